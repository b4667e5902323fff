//! The findings for a person to read.

use std::fmt::{Display, Formatter, Result};

use super::{
    Report,
    advice::Advice,
    findings::{GpuFindings, Verdict},
    nvml::User,
};
use crate::report::size;

/// Names of processes, paths and variables come from others, so control characters are replaced.
fn line(f: &mut Formatter, label: &str, text: impl Display) -> Result {
    let text = text.to_string().replace(char::is_control, "\u{FFFD}");
    writeln!(f, "  {label:<18}{text}")
}

fn yes_or_no(answer: bool) -> &'static str {
    if answer { "yes" } else { "no" }
}

fn unknown(reason: &Option<String>) -> String {
    format!("unknown: {}", reason.as_deref().unwrap_or_default())
}

impl Display for Verdict {
    fn fmt(&self, f: &mut Formatter) -> Result {
        write!(f, "{}: {}", yes_or_no(self.works), self.detail)
    }
}

impl Display for User {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let name = self.name.as_deref().unwrap_or("unnamed");
        let kind = if self.graphics { "graphics" } else { "compute" };
        let memory = self
            .memory
            .map_or(String::new(), |bytes| format!(", {}", size(bytes)));
        write!(f, "{name} (pid {}, {kind}{memory})", self.pid)
    }
}

fn write_gpu(f: &mut Formatter, gpu: &GpuFindings) -> Result {
    let usage = &gpu.usage;
    let number = gpu.index.map_or("sim".into(), |index| index.to_string());
    writeln!(f, "\nGPU {number}: {}", gpu.name)?;
    if let Some(pci) = &gpu.pci {
        let node = gpu
            .numa_node
            .map_or("no NUMA node".into(), |node| format!("NUMA node {node}"));
        line(f, "PCI", format!("{pci}, {node}"))?;
    }
    let free = usage
        .free_memory
        .map_or(String::new(), |free| format!(", {} free", size(free)));
    line(f, "Memory", size(gpu.memory) + &free)?;
    let bar1 = gpu.bar1.map_or(unknown(&gpu.bar1_error), |bar1| {
        let [total, free, pinnable] = [bar1.total, bar1.free, bar1.pinnable].map(size);
        format!("{total}, {free} free, {pinnable} pinnable by gdrcopy or nvidia-peermem")
    });
    line(f, "BAR1", bar1)?;
    let [budget, page] = [gpu.default_budget, gpu.page_size].map(size);
    line(f, "Default budget", format!("{budget}, in {page} pages"))?;
    if let Some(display) = usage.drives_display {
        line(f, "Drives a display", yes_or_no(display))?;
    }
    match usage.users.as_deref() {
        None => line(f, "Other users", unknown(&usage.users_error)),
        Some([]) => line(f, "Other users", "none that this process can see"),
        Some(users) => users
            .iter()
            .try_for_each(|user| line(f, "Other user", user)),
    }?;
    if gpu.backends.is_none() {
        let text = format!("not tried, since that takes a context; use `--device {number}`");
        line(f, "Back ends", text)?;
    }
    for backend in gpu.backends.iter().flatten() {
        line(f, &format!("Back end {}", backend.name), backend)?;
    }
    let mut label = "Has a window";
    for Verdict {
        name,
        works,
        detail,
    } in gpu.memory_kinds.iter().flatten()
    {
        line(
            f,
            label,
            format!("{name} memory: {}, {detail}", yes_or_no(*works)),
        )?;
        label = "";
    }
    for path in &gpu.rdma_paths {
        line(f, &format!("RDMA {}", path.name), path)?;
    }
    Ok(())
}

impl Display for Report {
    fn fmt(&self, f: &mut Formatter) -> Result {
        let Self { findings, advice } = self;
        if findings.simulated {
            writeln!(
                f,
                "The GPU and its figures are simulated. The machine's are real.\n"
            )?;
        }
        let container = if findings.container {
            ", in a container"
        } else {
            ""
        };
        writeln!(f, "gdr-window {}{container}", findings.version)?;
        line(f, "Linux", findings.kernel.as_deref().unwrap_or("unknown"))?;
        let driver = findings.driver_version.as_deref();
        line(f, "NVIDIA driver", driver.unwrap_or("none found"))?;
        line(f, "CUDA", &findings.cuda)?;
        if let Some(list) = &findings.cuda_visible_devices {
            line(f, "Visible GPUs", format!("CUDA_VISIBLE_DEVICES={list}"))?;
        }
        line(f, "gdrcopy", &findings.gdrcopy)?;
        line(f, "RDMA", &findings.rdma)?;
        line(f, "The send command", &findings.send)?;
        match &findings.mps_pipe {
            Some(pipe) => line(f, "MPS", format!("a control pipe is at {pipe}")),
            None => line(f, "MPS", "no"),
        }?;
        let limits = &findings.limits;
        for (label, limit) in [
            ("Address space", limits.address_space.map(size)),
            ("Locked memory", limits.locked_memory.map(size)),
            (
                "Open files",
                limits.open_files.map(|count| count.to_string()),
            ),
        ] {
            line(f, label, limit.as_deref().unwrap_or("unlimited"))?;
        }
        for gpu in &findings.gpus {
            write_gpu(f, gpu)?;
        }

        let none = if advice.is_empty() { ": none" } else { "" };
        writeln!(f, "\nAdvice{none}")?;
        for Advice { gpu, text, .. } in advice {
            match gpu {
                Some(index) => writeln!(f, "  - GPU {index}: {text}"),
                None => writeln!(f, "  - {text}"),
            }?;
        }
        Ok(())
    }
}
