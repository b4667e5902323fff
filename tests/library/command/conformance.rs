//! Runs `gdr-window selftest`, the one conformance suite, against each back end, and a short soak.

use std::process::{Command, Output};

use serde_json::Value;

use crate::support::{
    doubles::{Doubles, Setup, driver, gdrcopy},
    effort::some_branches,
};

/// What a driver that loads no kernels, and tells nothing of BAR1, cannot show.
pub const BEYOND_THE_DOUBLES: [&str; 6] = [
    "kernel-reads-window",
    "window-reads-kernel",
    "polling-kernel",
    "swap-behind-kernel",
    "beside-spinning-kernel",
    "driver-count",
];

pub fn command(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gdr-window"));
    command.args(arguments.split(' '));
    command
}

#[track_caller]
pub fn report(command: &mut Command, status: i32) -> Value {
    let Output {
        status: ended,
        stdout,
        stderr,
    } = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&stdout);
    let stderr = String::from_utf8_lossy(&stderr);
    assert_eq!(ended.code(), Some(status), "{stdout}\n{stderr}");
    serde_json::from_str(&stdout).unwrap()
}

/// The names of a back end's rows that have a status. Checks the counts, and that each row says
/// why.
pub fn names<'a>(report: &'a Value, backend: &str, status: &str) -> Vec<&'a str> {
    let rows = report["results"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["status"] == status);
    assert_eq!(report[status], rows.clone().count());
    assert!(rows.clone().all(|row| {
        row["detail"]
            .as_str()
            .is_some_and(|detail| !detail.is_empty())
    }));
    rows.filter(|row| row["backend"] == backend)
        .map(|row| row["name"].as_str().unwrap())
        .collect()
}

fn gdrcopy_conforms(doubles: Doubles) {
    // The `lease-overlap` check pins a page twice on purpose.
    let doubles = doubles.knob("overlapping_pins", 1);
    let report = report(
        doubles.apply(&mut command("selftest -d 0 --backend gdrcopy --json")),
        0,
    );
    assert_eq!(
        (&report["backend"], &report["simulated"]),
        (&"gdrcopy".into(), &false.into())
    );
    assert_eq!(names(&report, "gdrcopy", "skipped"), BEYOND_THE_DOUBLES);
    assert!(names(&report, "gdrcopy", "passed").contains(&"adopt-cudamalloc"));
}

#[test]
fn without_a_gpu_nothing_passes_unless_the_simulator_was_asked_for() {
    let doubles = Doubles::new(Setup::CudaOnly).knob("no_device", 1);
    for arguments in ["selftest", "soak --operations 100"] {
        let output = doubles.apply(&mut command(arguments)).output().unwrap();
        let names_the_flag = String::from_utf8_lossy(&output.stderr).contains("-d sim");
        assert!(
            output.status.code() == Some(1) && names_the_flag && output.stdout.is_empty(),
            "{output:?}"
        );
    }
}

#[test]
fn sim_conforms_and_skips_only_what_needs_cuda() {
    let report = report(&mut command("selftest -d sim --json"), 0);
    assert_eq!(
        (&report["backend"], &report["simulated"]),
        (&"sim".into(), &true.into())
    );
    let adoption =
        ["vmm", "segments", "cudamalloc", "pool", "slice"].map(|kind| format!("adopt-{kind}"));
    let need_cuda: Vec<_> = adoption
        .iter()
        .map(String::as_str)
        .chain(["refuse-managed"])
        .collect();
    assert_eq!(
        names(&report, "sim", "skipped"),
        [&need_cuda, &BEYOND_THE_DOUBLES[..5]].concat()
    );
    assert!(names(&report, "sim", "passed").contains(&"driver-count"));
}

#[test]
fn gdrcopy_2_3_conforms() {
    gdrcopy_conforms(Doubles::new(Setup::Gdrapi23));
}

#[test]
fn gdrcopy_2_6_conforms() {
    gdrcopy_conforms(gdrcopy().knob("lazy_blocking_copies", 1));
}

#[test]
fn gdrcopy_2_6_conforms_in_dma_buf_mode() {
    gdrcopy_conforms(gdrcopy().knob("gdr_dma_buf", 1));
}

#[test]
fn the_driver_back_end_conforms_and_soaks() {
    for doubles in some_branches().map(|branch| Doubles::new(Setup::Driver(branch))) {
        let suite = report(
            doubles.apply(&mut command("selftest -d 0 --backend driver --json")),
            0,
        );
        assert_eq!(
            names(&suite, "driver", "skipped"),
            BEYOND_THE_DOUBLES[..5],
            "{suite}"
        );
        let soak = report(
            doubles.apply(&mut command("soak -d 0 --operations 2000 --json")),
            0,
        );
        assert!(
            soak["backend"] == "driver" && soak["tenant_visits"].as_u64() > Some(0),
            "{soak}"
        );
    }
}

#[test]
fn kinds_of_memory_that_the_driver_back_end_may_not_map_show_as_skipped() {
    let doubles = driver().env("GDR_WINDOW_SECCOMP", "off");
    let report = report(
        doubles.apply(&mut command("selftest -d 0 --backend driver --json")),
        0,
    );
    assert_eq!(
        names(&report, "driver", "skipped")[..4],
        ["adopt-vmm", "adopt-cudamalloc", "adopt-pool", "adopt-slice"]
    );
    assert!(names(&report, "driver", "passed").contains(&"adopt-segments"));
}

#[test]
fn a_failed_check_fails_the_run_and_a_small_card_skips_the_large_buffers() {
    let doubles = gdrcopy()
        .knob("memory_bytes", 200 << 20)
        .knob("fail.cuMemcpyDtoDAsync_v2", 1);
    let report = report(
        doubles.apply(&mut command("selftest --window 256K --json")),
        1,
    );
    assert_eq!(names(&report, "gdrcopy", "failed"), ["copy-from"]);
    assert!(names(&report, "gdrcopy", "skipped").contains(&"past-4-gib"));
    assert_eq!(names(&report, "driver", "skipped"), ["open"]);
}

#[test]
fn a_back_end_that_corrupts_bytes_fails() {
    let doubles = gdrcopy().knob("gdr_wrong_page", 1);
    let report = report(doubles.apply(&mut command("selftest --json")), 1);
    assert_eq!(names(&report, "gdrcopy", "failed"), ["open"]);
    assert!(
        report["results"][0]["detail"]
            .as_str()
            .unwrap()
            .contains("different bytes"),
        "{report}"
    );

    let named = doubles
        .apply(&mut command("selftest --backend gdrcopy"))
        .output()
        .unwrap();
    assert!(
        named.status.code() == Some(1)
            && String::from_utf8_lossy(&named.stderr).contains("different bytes")
    );
}

#[test]
fn a_busy_aperture_skips_the_checks_that_need_more_room() {
    let doubles = gdrcopy()
        .knob("overlapping_pins", 1)
        .knob("tenant_bytes", 218 << 20);
    let report = report(doubles.apply(&mut command("selftest --json")), 0);
    assert!(
        names(&report, "gdrcopy", "skipped").contains(&"lease"),
        "{report}"
    );
    assert!(
        names(&report, "gdrcopy", "passed").contains(&"sliding"),
        "{report}"
    );
}

#[test]
fn a_gpu_on_which_nothing_opens_does_not_pass() {
    let doubles = gdrcopy().knob("geforce", 1);
    let report = report(doubles.apply(&mut command("selftest --json")), 1);
    assert_eq!(
        (&report["backend"], &report["passed"], &report["skipped"]),
        (&Value::Null, &0.into(), &2.into())
    );
}

#[test]
fn bad_usage_is_refused() {
    for arguments in [
        "selftest -d sim --window 64K",
        "selftest -d sim --window 1G",
        "selftest -d 0 --window 220M",
        "soak -d 0 --window 220M",
        "soak -d sim --operations 0",
        "soak -d sim --seconds nan",
        "soak -d sim --seconds 1 --operations 5",
    ] {
        let output = gdrcopy().apply(&mut command(arguments)).output().unwrap();
        assert!(
            output.status.code() == Some(2) && output.stdout.is_empty(),
            "{arguments}: {output:?}"
        );
    }
}

#[test]
fn a_soak_on_sim_outlasts_its_tenant() {
    let report = report(
        &mut command("soak -d sim --operations 20000 --seed 7 --json"),
        0,
    );
    assert_eq!(
        (&report["operations"], &report["window"]),
        (&20_000.into(), &(4 << 20).into())
    );
    assert!(
        report["refusals"].as_u64() > Some(0) && report["maps"] == report["unmaps"],
        "{report}"
    );
}

#[test]
fn a_soak_keeps_to_the_rules_of_gdrcopy() {
    // Contiguous leases overlap. The aperture has room for just the budget and the tenant.
    let doubles = gdrcopy()
        .knob("overlapping_pins", 1)
        .knob("pin_limit", 8 << 20);
    let report = report(
        doubles.apply(&mut command("soak -d 0 --operations 2000 --json")),
        0,
    );
    assert!(
        report["backend"] == "gdrcopy" && report["tenant_visits"].as_u64() > Some(0),
        "{report}"
    );
    assert_eq!(report["refusals"], 0);
}

#[test]
fn a_soak_covers_each_kind_of_memory_that_has_a_window() {
    let adopted = |doubles: Doubles| {
        report(
            doubles.apply(&mut command("soak -d 0 --operations 500 --json")),
            0,
        )["adopted"]
            .take()
    };
    let kinds = [
        "cudaMalloc",
        "pool",
        "exportable cuMemCreate",
        "other cuMemCreate",
    ];
    assert_eq!(adopted(driver()), Value::from(&kinds[..]));
    let without_seccomp = adopted(driver().env("GDR_WINDOW_SECCOMP", "off"));
    assert_eq!(without_seccomp, Value::from(&kinds[2..3]));
}
