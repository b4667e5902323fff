//! The second process, which exposes the arrays. It takes its orders on its standard input, and
//! answers each with one line, so it ends when the first process does.

use std::{
    env,
    io::{self, BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
};

use anyhow::{Context, Result};
use gdr_window::{
    Gpu,
    rdma::{Endpoint, Exposure},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    summary::Footprint,
    work::{CheckedArray, Work},
};

/// The name of the array.
pub const NAME: &str = "netbw";

#[derive(Serialize, Deserialize)]
pub enum Order {
    Ticket,
    Expose(Work),
    /// Each has the round's number.
    Fill(u64),
    Check(u64),
    Footprint,
}

/// Runs in the second process.
pub fn serve(endpoint: &Endpoint, gpu: Option<&Gpu>) -> Result<()> {
    let before = Footprint::now(gpu)?;
    let mut exposed: Option<CheckedArray> = None;
    for line in io::stdin().lines() {
        let answer = match (serde_json::from_str(&line?)?, &mut exposed) {
            (Order::Ticket, _) => endpoint.ticket()?.into(),
            (Order::Footprint, _) => serde_json::to_value(Footprint::now(gpu)?.since(before))?,
            (Order::Expose(work), exposed) => {
                if exposed.take().is_some() {
                    endpoint.withdraw(NAME)?;
                }
                let array = exposed.insert(CheckedArray::new(gpu, work, true)?).array();
                endpoint
                    .expose(NAME, Exposure::new(array).writable(true))?
                    .into()
            }
            (Order::Fill(round), array) => array
                .as_mut()
                .context("nothing is exposed")?
                .fill(round)?
                .into(),
            (Order::Check(round), array) => array
                .as_mut()
                .context("nothing is exposed")?
                .check(round)?
                .into(),
        };
        writeln!(io::stdout(), "{answer}")?;
    }
    Ok(())
}

/// The first process's handle to the second.
pub struct Owner {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Owner {
    /// Runs this command again, with the same flags and these.
    pub fn start(flags: &[&str]) -> Result<Self> {
        let mut child = Command::new(env::current_exe()?)
            .args(env::args_os().skip(1))
            .args(flags)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start the second process")?;
        let answers = BufReader::new(child.stdout.take().context("it has no output")?);
        Ok(Self { child, answers })
    }

    pub fn ask<T: DeserializeOwned>(&mut self, order: &Order) -> Result<T> {
        let mut ask = || -> Result<T> {
            let mut orders = self.child.stdin.as_ref().context("it has no input")?;
            writeln!(orders, "{}", serde_json::to_string(order)?)?;
            let mut answer = String::new();
            self.answers.read_line(&mut answer)?;
            Ok(serde_json::from_str(&answer)?)
        };
        ask()
            .ok()
            .context("the second process has failed; see its message above")
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // This closes its input first.
        _ = self.child.wait();
    }
}
