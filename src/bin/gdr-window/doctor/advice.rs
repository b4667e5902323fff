//! Advice, as a pure function of the findings.

use gdr_window::{GIB, MIB};
use serde::Serialize;

use super::findings::{Aperture, Findings, GpuFindings};
use crate::{cuda_memory::Kind, report::size};

/// The cards for NVIDIA's Display Mode Selector. It rewrites firmware, so it is named for no other.
const SELECTOR_CARDS: [&str; 9] = [
    "A40",
    "L40",
    "L40S",
    "RTX A5000",
    "RTX A5500",
    "RTX A6000",
    "RTX 5000 Ada",
    "RTX 6000 Ada",
    "RTX PRO 6000",
];
/// More than the driver maps for itself and a context or two.
const DRIVER_BAR1: u64 = 16 * MIB;
/// With fewer descriptors, the cap on slots binds before a small BAR1 does.
const FEW_FILES: u64 = 256;
/// Too little for a staging ring in host memory that is registered with a NIC.
const LITTLE_LOCKED: u64 = 64 * MIB;

#[derive(Serialize)]
pub struct Advice {
    /// A name that scripts can match; the text may change.
    pub topic: &'static str,
    /// The CUDA number of the GPU that it is about.
    pub gpu: Option<u32>,
    pub text: String,
}

/// Matches whole words, so that an A400 or an RTX A4000 is no A40.
fn has_display_modes(name: &str) -> bool {
    let name = format!(" {name} ");
    let is_mobile = [" Laptop ", " Embedded "]
        .iter()
        .any(|word| name.contains(word));
    !is_mobile
        && SELECTOR_CARDS
            .iter()
            .any(|card| name.contains(&format!(" {card} ")))
}

fn on_small_bar(gpu: &GpuFindings, bar1: Aperture, say: &mut impl FnMut(&'static str, String)) {
    let total = size(bar1.total);
    let memory = size(gpu.memory);
    let mut topic = "resizable-bar";
    let enlarge = match gpu.largest_bar1 {
        Some(largest) if largest <= bar1.total => {
            topic = "small-bar";
            "This card offers no larger size as it is set up."
        }
        Some(largest) => &format!(
            "The card offers {}: turn on Above 4G Decoding and Resizable BAR in the machine's firmware.",
            size(largest)
        ),
        None => {
            "If `lspci -vv` shows Resizable BAR for the card, turn on that and Above 4G Decoding in the machine's firmware."
        }
    };
    say(
        topic,
        format!(
            "BAR1 is {total} for {memory} of memory, so the window slides; buffers of any size still work. {enlarge}"
        ),
    );
    if has_display_modes(&gpu.name) {
        say("display-mode", "NVIDIA's Display Mode Selector can give this card a larger BAR1; its compute mode turns the display outputs off. It rewrites firmware, and a machine that cannot fit the larger BAR1 may not boot: check NVIDIA's page for your card and machine first.".into());
    }
    let held = bar1.total - bar1.free;
    if gpu.usage.drives_display == Some(true)
        || gpu.usage.users.iter().flatten().any(|user| user.graphics)
    {
        say(
            "display",
            format!(
                "Graphics programs share this BAR1 ({} of {total} is in use), and a full one can lock up the desktop. Keep the default budget, or move the display to another GPU.",
                size(held)
            ),
        );
    } else if held > DRIVER_BAR1 && bar1.free < bar1.total / 2 {
        say(
            "crowded",
            format!(
                "Other processes hold {} of BAR1, which leaves {} free. Those that use this library with a default budget give way; stop the others for more speed.",
                size(held),
                size(bar1.free)
            ),
        );
    }
}

fn on_gpu(gpu: &GpuFindings, container: bool, mut say: impl FnMut(&'static str, String)) {
    if let Some(bar1) = gpu.bar1.filter(|bar1| bar1.total < gpu.memory) {
        on_small_bar(gpu, bar1, &mut say);
    }
    if let Some(free) = gpu.usage.free_memory.filter(|&free| free < gpu.memory / 10) {
        say(
            "memory",
            format!(
                "Only {} of memory is free, so allocating may fail. Stop the other users.",
                size(free)
            ),
        );
    }
    let Some(backends) = &gpu.backends else {
        return;
    };
    let gdrcopy = backends.iter().find(|backend| backend.name == "gdrcopy");
    if let Some(working) = backends.iter().find(|backend| backend.works) {
        for failing in backends.iter().filter(|backend| !backend.works) {
            say(
                "back-end",
                format!(
                    "The {} back end does not work here, so the {} back end maps this GPU. One is enough; mend the reason given if you want both.",
                    failing.name, working.name
                ),
            );
        }
    } else {
        say("no-window", "No back end maps this GPU, so leases and the window route fail. Mend one of the reasons given; the auto and engine routes need no window.".into());
    }
    let lacking = gpu.memory_kinds.iter().flatten().filter(|kind| !kind.works);
    let lacking: Vec<_> = lacking.map(|kind| kind.name.as_str()).collect();
    if !lacking.is_empty() {
        let kinds = lacking.join(", ");
        say(
            "memory-kinds",
            format!(
                "These kinds of adopted memory have no window here, and copy by the engine: {kinds}. Mend the reasons given, or allocate with `Gpu::alloc`."
            ),
        );
    }
    if lacking.contains(&Kind::Malloc.name()) && gdrcopy.is_some_and(|gdrcopy| !gdrcopy.works) {
        let flag = if container {
            ", and give the container `--device /dev/gdrdrv`"
        } else {
            ""
        };
        say(
            "gdrcopy",
            format!(
                "On a card with GPUDirect RDMA, gdrcopy also maps cudaMalloc memory. Install gdrcopy 2.3 or later{flag}."
            ),
        );
    }
}

fn on_machine(findings: &Findings, mut say: impl FnMut(&'static str, String)) {
    let Findings {
        limits,
        cuda,
        rdma,
        container,
        ..
    } = findings;
    if !cuda.works {
        match &findings.cuda_visible_devices {
            _ if findings.cuda_lacks_address_space => {}
            Some(list) if findings.driver_version.is_some() => {
                say("visible-devices", format!("CUDA_VISIBLE_DEVICES is {list:?}, which may hide every GPU. Unset it."));
            }
            _ if *container => say("container", "Start the container with `--gpus all`, on a host that has the NVIDIA driver and Container Toolkit.".into()),
            _ if findings.driver_version.is_some() => say("driver", "NVIDIA's kernel module is loaded, but CUDA does not start. Install libcuda of the same version, and reboot after a driver update.".into()),
            _ => say("driver", "Install NVIDIA driver 525 or later.".into()),
        }
        say(
            "sim",
            "With no GPU, `--device sim` runs the commands on a simulated RTX A4000.".into(),
        );
    }
    if *container && findings.lacks_rdma_nodes {
        say("container", "For RDMA, start the container with `--device /dev/infiniband --ulimit memlock=-1 --network host`.".into());
    }
    if rdma.works && !findings.send.works {
        say(
            "send",
            format!(
                "RDMA works here, but `send` would fail: {}.",
                findings.send.detail
            ),
        );
    }
    if let Some(limit) = limits.address_space {
        let effect = if limit <= 4 * GIB {
            "CUDA may not start"
        } else {
            "large buffers and cudarc's pool memory can fail"
        };
        say(
            "address-space",
            format!(
                "`ulimit -v` is {}, and CUDA counts device addresses against it, so {effect} with a false \"out of memory\". Lift it, and limit memory with a cgroup instead.",
                size(limit)
            ),
        );
    }
    if let Some(limit) = limits.open_files.filter(|&limit| limit < FEW_FILES) {
        say(
            "open-files",
            format!(
                "`ulimit -n` is {limit}, which caps the window at {} slots. Raise it to 8192.",
                limit / 2
            ),
        );
    }
    if let Some(limit) = limits
        .locked_memory
        .filter(|&limit| rdma.works && limit < LITTLE_LOCKED)
    {
        let remedy = if *container {
            "Start the container with `--ulimit memlock=-1`"
        } else {
            "Make it unlimited"
        };
        say(
            "locked-memory",
            format!(
                "`ulimit -l` is {}, so registering memory with a NIC can fail. {remedy}.",
                size(limit)
            ),
        );
    }
    if findings.mps_pipe.is_some() {
        say("mps", "MPS seems to be on. Its clients share one BAR1, so on a small one keep the default budget, or give each a part.".into());
    }
}

pub fn advise(findings: &Findings) -> Vec<Advice> {
    let mut all = Vec::new();
    let mut add = |gpu, topic, text| all.push(Advice { topic, gpu, text });
    on_machine(findings, |topic, text| add(None, topic, text));
    for gpu in &findings.gpus {
        on_gpu(gpu, findings.container, |topic, text| {
            add(gpu.index, topic, text)
        });
    }
    all
}

#[cfg(test)]
mod tests {
    use super::{
        super::findings::{Limits, Verdict},
        *,
    };

    fn verdict(name: &str, failure: Option<&str>) -> Verdict {
        Verdict::new(name, failure.map_or(Ok(""), Err))
    }

    fn small_bar(gpu: &mut GpuFindings, name: &str, free_mib: u64) {
        gpu.name = name.into();
        gpu.bar1 = Some(Aperture {
            total: 256 * MIB,
            free: free_mib * MIB,
            pinnable: free_mib.min(220) * MIB,
        });
    }

    /// The advice for a machine on which everything works, after a change.
    fn advice(change: impl FnOnce(&mut Findings)) -> Vec<Advice> {
        let gpu = GpuFindings {
            name: "NVIDIA L40S".into(),
            memory: 48 * GIB,
            bar1: Some(Aperture {
                total: 64 * GIB,
                free: GIB,
                pinnable: GIB,
            }),
            backends: Some(vec![verdict("gdrcopy", None), verdict("driver", None)]),
            ..GpuFindings::default()
        };
        let mut findings = Findings {
            cuda: verdict("cuda", None),
            rdma: verdict("rdma", None),
            send: verdict("send", None),
            gpus: vec![gpu],
            ..Findings::default()
        };
        change(&mut findings);
        advise(&findings)
    }

    fn topics(change: impl FnOnce(&mut Findings)) -> Vec<&'static str> {
        advice(change).iter().map(|advice| advice.topic).collect()
    }

    #[test]
    fn a_healthy_machine_gets_none() {
        assert_eq!(topics(|found| found.container = true), [""; 0]);
    }

    #[test]
    fn a_back_end_or_a_send_that_does_not_work_always_has_advice() {
        for [failing, working] in [["gdrcopy", "driver"], ["driver", "gdrcopy"]] {
            let backends = vec![verdict(failing, Some("")), verdict(working, None)];
            let [only] = &advice(|found| found.gpus[0].backends = Some(backends))[..] else {
                panic!()
            };
            assert!(
                only.text
                    .starts_with(&format!("The {failing} back end does not work")),
                "{}",
                only.text
            );
        }
        assert_eq!(
            topics(|found| found.send = verdict("send", Some("not built"))),
            ["send"]
        );
    }

    #[test]
    fn the_selector_is_named_only_for_its_cards_with_a_small_bar() {
        let named = |name| {
            topics(|found| small_bar(&mut found.gpus[0], name, 252)).contains(&"display-mode")
        };
        for name in [
            "NVIDIA A40",
            "NVIDIA RTX A5000",
            "NVIDIA RTX 6000 Ada Generation",
            "NVIDIA L40S",
        ] {
            assert!(named(name), "{name}");
        }
        for name in [
            "NVIDIA RTX A4000",
            "NVIDIA RTX A400",
            "NVIDIA L4",
            "NVIDIA RTX A5000 Laptop GPU",
            "NVIDIA A40-8Q",
        ] {
            assert!(!named(name), "{name}");
        }
    }

    #[test]
    fn resizing_is_advised_unless_the_card_offers_no_more() {
        let with = |largest| {
            advice(|found| {
                small_bar(&mut found.gpus[0], "NVIDIA RTX A4000", 252);
                found.gpus[0].largest_bar1 = largest;
            })
        };
        assert!(
            with(Some(16 * GIB))[0].text.contains("offers 16.0 GiB")
                && with(None)[0].text.contains("lspci")
        );
        assert!(matches!(
            with(Some(256 * MIB))[..],
            [Advice {
                topic: "small-bar",
                ..
            }]
        ));
    }

    #[test]
    fn a_display_or_other_processes_are_blamed_for_a_small_bar_in_use() {
        let with = |free_mib, display| {
            topics(|found| {
                small_bar(&mut found.gpus[0], "NVIDIA RTX A4000", free_mib);
                found.gpus[0].usage.drives_display = Some(display);
            })
        };
        assert_eq!(with(252, false), ["resizable-bar"]);
        assert_eq!(with(100, false), ["resizable-bar", "crowded"]);
        assert_eq!(with(100, true), ["resizable-bar", "display"]);
        assert_eq!(
            topics(|found| found.gpus[0].usage.free_memory = Some(GIB)),
            ["memory"]
        );
    }

    #[test]
    fn container_flags_are_given_only_in_a_container() {
        let text = |container| {
            let all = advice(|found| {
                found.container = container;
                found.cuda = verdict("cuda", Some("no libcuda"));
                found.rdma = verdict("rdma", Some("no node"));
                found.lacks_rdma_nodes = true;
                found.gpus[0].backends =
                    Some(vec![verdict("gdrcopy", Some("")), verdict("driver", None)]);
                found.gpus[0].memory_kinds = Some(vec![verdict("cudaMalloc", Some(""))]);
            });
            all.into_iter()
                .map(|advice| advice.text)
                .collect::<String>()
        };
        for flag in [
            "--gpus all",
            "--device /dev/infiniband",
            "--device /dev/gdrdrv",
        ] {
            assert!(
                text(true).contains(flag) && !text(false).contains(flag),
                "{flag}"
            );
        }
    }

    #[test]
    fn limits_are_named_and_a_limit_that_stops_cuda_is_not_blamed_on_the_driver() {
        let limited = topics(|found| {
            found.cuda = verdict("cuda", Some("no memory"));
            found.cuda_lacks_address_space = true;
            found.limits = Limits {
                address_space: Some(4 * GIB),
                locked_memory: Some(MIB),
                open_files: Some(64),
            };
        });
        assert_eq!(
            limited,
            ["sim", "address-space", "open-files", "locked-memory"]
        );
    }

    #[test]
    fn hidden_gpus_and_no_back_end_are_named() {
        let hidden = topics(|found| {
            found.cuda = verdict("cuda", Some("no device"));
            found.cuda_visible_devices = Some("".into());
            found.driver_version = Some("580".into());
        });
        assert_eq!(hidden, ["visible-devices", "sim"]);
        assert_eq!(
            topics(|found| found.gpus[0].backends = Some(vec![verdict("driver", Some(""))])),
            ["no-window"]
        );
    }
}
