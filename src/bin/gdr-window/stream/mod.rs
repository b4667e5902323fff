//! Not built yet.
#[derive(clap::Args)]
pub struct RecvOptions {}
#[derive(clap::Args)]
pub struct SendOptions {}
pub fn recv(_: &RecvOptions) -> anyhow::Result<()> {
    anyhow::bail!("not built yet")
}
pub fn send(_: &SendOptions) -> anyhow::Result<()> {
    anyhow::bail!("not built yet")
}
