//! The benchmark commands, as a user runs them.

use std::{
    fs::File,
    process::{Command, Output},
};

use serde_json::Value;

use crate::support::doubles::{driver, gdrcopy};

fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gdr-window"));
    // Hides any real GPU, so that the result is the same on every machine.
    command.args(arguments).env("CUDA_VISIBLE_DEVICES", "");
    command
}

fn run(arguments: &[&str]) -> Output {
    command(arguments).output().unwrap()
}

fn json(arguments: &[&str]) -> Value {
    let output = run(&[arguments, &["--json"]].concat());
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::from_slice(&output.stdout).unwrap()
}

fn names(report: &Value, direction: &str) -> Vec<String> {
    let rows = report["results"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["direction"] == direction);
    rows.map(|row| row["name"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn copybw_measures_blocks_beside_cuda_s_own_calls() {
    let arguments = ["copybw", "-s", "1100000", "-o", "3", "--block", " 1 kib"];
    let report = json(&[&arguments[..], &["-d", "sim"]].concat());
    let ours = ["contiguous", "rows", "slices", "engine", "rows-pinned"];
    assert_eq!([names(&report, "write"), names(&report, "read")], [ours; 2]);
    assert_eq!(report["results"][2]["bytes"], 1074 * 1024);

    for (version, words) in [
        (13_000, "rows-pinned / batch-pinned"),
        (12_000, "Skipped cuda-batch"),
    ] {
        let mut command = command(&arguments);
        command.env_remove("CUDA_VISIBLE_DEVICES");
        let output = driver()
            .knob("driver_version", version)
            .apply(&mut command)
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(
            text.contains("rows / cuda-loop") && text.contains(words),
            "{output:?}"
        );
    }
    for block in ["0", "2M"] {
        let output = run(&["copybw", "-d", "sim", "-s", "1M", "--block", block]);
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains("from one byte to 1.0 MiB"));
    }
}

#[test]
fn copybw_slides_verifies_and_reports() {
    let report = json(&[
        "copybw",
        "-d",
        "sim",
        "-s",
        "9000001",
        "-o",
        "65535",
        "--window",
        "1100000",
        "--threads",
        "3",
    ]);
    assert_eq!(
        (
            &report["simulated"],
            &report["verified"],
            &report["backend"]
        ),
        (&true.into(), &true.into(), &"sim".into())
    );
    assert_eq!(
        [&report["size"], &report["offset"], &report["window"]],
        [9_000_001, 65_535, 1 << 20]
    );
    assert!(
        report["peak_mapped"].as_u64().unwrap() <= 1 << 20 && report["maps"].as_u64().unwrap() > 8
    );
    assert_eq!(report["maps"], report["unmaps"]);

    let window = &report["results"][0];
    let rate = |field: &str| window[field].as_f64().unwrap();
    assert!(
        window["bytes"] == 9_000_001
            && 0.0 < rate("min")
            && rate("min") <= rate("gb_per_s")
            && rate("gb_per_s") <= rate("max")
    );
}

#[test]
fn the_smallest_runs_work() {
    for command in ["copybw", "apiperf"] {
        assert_eq!(
            json(&[command, "-d", "sim", "-s", "1", "--threads", "0"])["verified"],
            true
        );
    }
    for command in ["copybw", "copylat", "apiperf"] {
        assert_eq!(
            json(&[
                command, "-d", "sim", "-s", "200K", "-o", "65535", "--window", "64K"
            ])["verified"],
            true
        );
    }
}

#[test]
fn without_a_gpu_it_says_so_first_and_labels_the_figures() {
    let output = run(&["copybw", "-s", "1M"]);
    assert!(output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).starts_with("note: using a simulated GPU"));
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(
        text.starts_with("Simulated figures") && text.contains("A plain sliding window"),
        "{text}"
    );
    assert!(
        !text.contains(" / "),
        "ratios mean nothing on the simulator: {text}"
    );
}

#[test]
fn copybw_adds_rows_on_request_and_explains_each() {
    let arguments = ["copybw", "-s", "1100K", "-o", "3", "--all"];
    let report = json(&[&arguments[..], &["-d", "sim"]].concat());
    let rows = names(&report, "read");
    for added in ["read-only", "host-copy", "auto-4", "auto-busy"] {
        assert!(rows.contains(&added.into()), "{rows:?}");
    }

    let output = driver()
        .apply(command(&arguments).args(["-d", "0"]))
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(
        output.status.success() && text.contains("\nauto-busy / cuda-busy: "),
        "{text}"
    );
    // Each row is named once in the table, and once before its meaning.
    for name in ["read-only", "host-copy", "auto-4", "cuda-busy", "plain-1"] {
        assert_eq!(
            text.lines()
                .filter(|line| line.trim_start().starts_with(name))
                .count(),
            2,
            "{text}"
        );
    }
}

#[test]
fn sizes_and_names_are_taken_as_people_type_them() {
    for size in [
        "1536K",
        "1536kb",
        "1536 KiB",
        " 1.5 mib ",
        "1.5MB",
        "1572864",
    ] {
        assert_eq!(
            json(&["copybw", "-d", " SIM", "--backend", "Sim", "-s", size])["size"],
            1_572_864,
            "{size}"
        );
    }
}

#[test]
fn bad_usage_exits_2_and_failure_exits_1() {
    let cases: [(&[&str], i32, &str); 10] = [
        (&["--threads", "257"], 2, "from 0 to 256"),
        (&["-s", "lots"], 2, "give a size such as"),
        (&["-s", "0"], 2, "at least one byte"),
        (&["-s", "15E", "-o", "15E"], 2, "overflow"),
        (&["-d", "gpu"], 2, "such as 0, or sim"),
        (&["--backend", "mmap"], 2, "not gdrcopy, driver or sim"),
        (&["-d", "0", "--backend", "sim"], 2, "only with each other"),
        (
            &["-d", "sim", "--window", "4K"],
            2,
            "less than one GPU page",
        ),
        (&["-d", "sim", "-s", "17G"], 1, "fits the GPU"),
        (&["-d", "0"], 1, "no NVIDIA GPU"),
    ];
    for (flags, status, message) in cases {
        let output = run(&[&["copybw"], flags].concat());
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(status)
                && said.contains(message)
                && output.stdout.is_empty(),
            "{flags:?}: {said}"
        );
    }
}

#[test]
fn copylat_and_apiperf_report_each_size() {
    let report = json(&["copylat", "-d", "sim", "-s", "100", "--window", "1M"]);
    assert_eq!(
        names(&report, "write"),
        ["window", "window-flushed", "auto", "auto-cold"].repeat(2)
    );
    assert!(
        report["results"]
            .as_array()
            .unwrap()
            .iter()
            .all(|row| row["micros"].as_f64().unwrap() > 0.0)
    );

    let report = json(&["apiperf", "-d", "sim", "--window", "1M"]);
    let maps = report["results"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["name"] == "map");
    assert_eq!(
        maps.map(|row| &row["bytes"]).collect::<Vec<_>>(),
        [64 << 10, 256 << 10, 1 << 20]
    );
}

#[test]
fn the_most_threads_that_the_library_takes_are_accepted() {
    assert_eq!(
        json(&["copybw", "-d", "sim", "-s", "8M", "--threads", "256"])["verified"],
        true
    );
}

#[test]
fn a_full_output_device_causes_no_panic() {
    let full = || File::options().write(true).open("/dev/full").unwrap();
    let commands: [&[&str]; 6] = [
        &["copybw", "-s", "1M"],
        &["copylat", "-s", "64"],
        &["apiperf", "-s", "64K"],
        &["soak", "-d", "sim", "--operations", "100"],
        &["selftest", "-d", "sim", "--window", "256K"],
        &["doctor"],
    ];
    for arguments in commands {
        let status = |command: &mut Command| command.output().unwrap().status.code();
        assert_eq!(
            status(command(arguments).stderr(full())),
            Some(0),
            "{arguments:?}"
        );
        assert_eq!(
            status(command(arguments).stderr(full()).stdout(full())),
            Some(1),
            "{arguments:?}"
        );
    }
}

/// Runs a benchmark while another process leaves it `free` bytes of BAR1.
fn beside_a_tenant(arguments: &[&str], free: i64, status: i32) -> Value {
    let doubles = gdrcopy().knob("tenant_bytes", (220 << 20) - free);
    let output = doubles
        .apply(command(arguments).args(["-d", "0", "--json"]))
        .output()
        .unwrap();
    assert_eq!(
        output.status.code(),
        Some(status),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::from_slice(&output.stdout).unwrap()
}

fn skipped(report: &Value) -> Vec<&str> {
    let rows = report["skipped"].as_array().unwrap().iter();
    assert!(
        rows.clone()
            .all(|row| row["reason"].as_str().unwrap().contains("cannot pin")),
        "{report}"
    );
    rows.map(|row| row["name"].as_str().unwrap()).collect()
}

#[test]
fn a_busy_aperture_costs_only_the_rows_that_do_not_fit() {
    let report = beside_a_tenant(&["apiperf", "-s", "16M"], 2 << 20, 0);
    assert_eq!(skipped(&report), ["4.0 MiB slots", "16.0 MiB slots"]);
    assert_eq!(
        report["results"].as_array().unwrap().last().unwrap()["bytes"],
        1 << 20
    );

    // With no room at all the window cannot be measured, which is a failure, but the rest is.
    let report = beside_a_tenant(&["copybw", "-s", "1M"], 0, 1);
    assert_eq!(
        skipped(&report),
        ["window", "naive", "resident", "resident-1 and plain-1"]
    );
    assert_eq!(
        names(&report, "write"),
        ["auto", "cuda-pageable", "cuda-pinned"]
    );
    let report = beside_a_tenant(&["copylat", "-s", "64"], 0, 1);
    assert_eq!(skipped(&report), ["window", "window-flushed"]);
    assert_eq!(
        names(&report, "read"),
        ["auto", "auto-cold", "cuda-pageable"].repeat(2)
    );
}
