//! Both ends over a fabric in memory.
