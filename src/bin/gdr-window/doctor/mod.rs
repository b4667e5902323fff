//! Not built yet.
#[derive(clap::Args)]
pub struct Options {}
pub fn run(_: &Options) -> anyhow::Result<()> {
    anyhow::bail!("not built yet")
}
