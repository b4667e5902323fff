//! Sending and receiving, over RDMA or TCP.

mod options;
mod reports;

mod endpoint;
mod frames;
mod ring;
mod server;
mod transfers;
