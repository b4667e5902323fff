//! The findings for a person to read.

use std::io::{Result, Write};

use super::{
    advice::Advice,
    findings::{Findings, GpuFindings, Verdict},
    users::User,
};
use crate::report::size;

/// Names of processes, paths and variables come from others, so control characters are replaced.
fn line(out: &mut impl Write, label: &str, text: &str) -> Result<()> {
    writeln!(
        out,
        "  {label:<18}{}",
        text.replace(char::is_control, "\u{FFFD}")
    )
}

fn verdict(out: &mut impl Write, label: &str, verdict: &Verdict) -> Result<()> {
    line(
        out,
        label,
        &format!(
            "{}: {}",
            if verdict.works { "yes" } else { "no" },
            verdict.detail
        ),
    )
}

fn user(
    User {
        pid,
        name,
        graphics,
        memory,
    }: &User,
) -> String {
    let memory = memory.map_or(String::new(), |bytes| format!(", {}", size(bytes)));
    let kind = if *graphics { "graphics" } else { "compute" };
    format!(
        "{} (pid {pid}, {kind}{memory})",
        name.as_deref().unwrap_or("unnamed")
    )
}

fn gpu(out: &mut impl Write, gpu: &GpuFindings) -> Result<()> {
    let number = gpu.index.map_or("sim".into(), |index| index.to_string());
    writeln!(out, "\nGPU {number}: {}", gpu.name)?;
    if let Some(pci) = &gpu.pci {
        let node = gpu
            .numa_node
            .map_or("no NUMA node".into(), |node| format!("NUMA node {node}"));
        line(out, "PCI", &format!("{pci}, {node}"))?;
    }
    let free = gpu
        .usage
        .free_memory
        .map_or(String::new(), |free| format!(", {} free", size(free)));
    line(out, "Memory", &format!("{}{free}", size(gpu.memory)))?;
    let unknown =
        |reason: &Option<String>| format!("unknown: {}", reason.as_deref().unwrap_or_default());
    let bar1 = gpu
        .bar1
        .map(|bar1| [bar1.total, bar1.free, bar1.pinnable].map(size));
    let bar1 = bar1.map(|[total, free, pinnable]| {
        format!("{total}, {free} free, {pinnable} pinnable by gdrcopy or nvidia-peermem")
    });
    line(
        out,
        "BAR1",
        &bar1.unwrap_or_else(|| unknown(&gpu.bar1_error)),
    )?;
    line(
        out,
        "Default budget",
        &format!(
            "{}, in {} pages",
            size(gpu.default_budget),
            size(gpu.page_size)
        ),
    )?;
    if let Some(display) = gpu.usage.drives_display {
        line(out, "Drives a display", if display { "yes" } else { "no" })?;
    }
    match gpu.usage.users.as_deref() {
        None => line(out, "Other users", &unknown(&gpu.usage.users_error))?,
        Some([]) => line(out, "Other users", "none that this process can see")?,
        Some(users) => users
            .iter()
            .try_for_each(|other| line(out, "Other user", &user(other)))?,
    }
    if gpu.backends.is_none() {
        line(
            out,
            "Back ends",
            &format!("not tried, since that takes a context; use `--device {number}`"),
        )?;
    }
    for backend in gpu.backends.iter().flatten() {
        verdict(out, &format!("Back end {}", backend.name), backend)?;
    }
    for (place, kind) in gpu.memory_kinds.iter().flatten().enumerate() {
        let answer = if kind.works { "yes" } else { "no" };
        line(
            out,
            if place == 0 { "Has a window" } else { "" },
            &format!("{} memory: {answer}, {}", kind.name, kind.detail),
        )?;
    }
    gpu.rdma_paths
        .iter()
        .try_for_each(|path| verdict(out, &format!("RDMA {}", path.name), path))
}

pub fn write(out: &mut impl Write, findings: &Findings, advice: &[Advice]) -> Result<()> {
    if findings.simulated {
        writeln!(
            out,
            "The GPU and its figures are simulated. The machine's are real.\n"
        )?;
    }
    let place = if findings.container {
        ", in a container"
    } else {
        ""
    };
    writeln!(out, "gdr-window {}{place}", findings.version)?;
    line(
        out,
        "Linux",
        findings.kernel.as_deref().unwrap_or("unknown"),
    )?;
    line(
        out,
        "NVIDIA driver",
        findings.driver_version.as_deref().unwrap_or("none found"),
    )?;
    verdict(out, "CUDA", &findings.cuda)?;
    if let Some(list) = &findings.cuda_visible_devices {
        line(out, "Visible GPUs", &format!("CUDA_VISIBLE_DEVICES={list}"))?;
    }
    verdict(out, "gdrcopy", &findings.gdrcopy)?;
    verdict(out, "RDMA", &findings.rdma)?;
    verdict(out, "The send command", &findings.send)?;
    line(
        out,
        "MPS",
        &findings
            .mps_pipe
            .as_ref()
            .map_or("no".into(), |pipe| format!("a control pipe is at {pipe}")),
    )?;
    let limits = &findings.limits;
    for (label, limit) in [
        ("Address space", limits.address_space.map(size)),
        ("Locked memory", limits.locked_memory.map(size)),
        (
            "Open files",
            limits.open_files.map(|count| count.to_string()),
        ),
    ] {
        line(out, label, limit.as_deref().unwrap_or("unlimited"))?;
    }
    findings.gpus.iter().try_for_each(|found| gpu(out, found))?;

    writeln!(
        out,
        "\nAdvice{}",
        if advice.is_empty() { ": none" } else { "" }
    )?;
    advice.iter().try_for_each(|Advice { gpu, text, .. }| {
        writeln!(
            out,
            "  - {}{text}",
            gpu.map_or(String::new(), |index| format!("GPU {index}: "))
        )
    })
}
