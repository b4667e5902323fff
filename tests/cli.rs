//! The benchmark commands, as a user runs them.
#![cfg(feature = "cli")]

use std::process::{Command, Output};

use serde_json::Value;

fn run(arguments: &[&str]) -> Output {
    // Hides any real GPU, so that the result is the same on every machine.
    Command::new(env!("CARGO_BIN_EXE_gdr-window"))
        .args(arguments)
        .env("CUDA_VISIBLE_DEVICES", "")
        .output()
        .unwrap()
}

fn json(arguments: &[&str]) -> Value {
    let output = run(&[arguments, &["--json"]].concat());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn names(report: &Value, direction: &str) -> Vec<String> {
    let rows = report["results"].as_array().unwrap().iter().filter(|row| row["direction"] == direction);
    rows.map(|row| row["name"].as_str().unwrap().to_owned()).collect()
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
        (&report["simulated"], &report["verified"], &report["backend"]),
        (&true.into(), &true.into(), &"sim".into())
    );
    assert_eq!([&report["size"], &report["offset"], &report["window"]], [9_000_001, 65_535, 1 << 20]);
    assert!(report["peak_mapped"].as_u64().unwrap() <= 1 << 20 && report["maps"].as_u64().unwrap() > 8);
    assert_eq!(report["maps"], report["unmaps"]);
    assert_eq!(names(&report, "read"), ["window", "naive", "resident", "auto"]);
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
        assert_eq!(json(&[command, "-d", "sim", "-s", "1", "--threads", "0"])["verified"], true);
    }
    for command in ["copybw", "copylat", "apiperf"] {
        assert_eq!(
            json(&[command, "-d", "sim", "-s", "200K", "-o", "65535", "--window", "64K"])["verified"],
            true
        );
    }
}

#[test]
fn without_a_gpu_it_says_so_first_and_labels_the_figures() {
    let output = run(&["copybw", "-s", "1M"]);
    assert!(output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).starts_with("note: using a simulated GPU"));
    assert!(String::from_utf8_lossy(&output.stdout).starts_with("Simulated figures"));
}

#[test]
fn sizes_and_names_are_taken_as_people_type_them() {
    for size in ["1536K", "1536kb", "1536 KiB", " 1.5 mib ", "1.5MB", "1572864"] {
        assert_eq!(
            json(&["copybw", "-d", " SIM", "--backend", "Sim", "-s", size])["size"],
            1_572_864,
            "{size}"
        );
    }
}

#[test]
fn bad_usage_exits_2_and_failure_exits_1() {
    let cases: [(&[&str], i32, &str); 9] = [
        (&["-s", "lots"], 2, "give a size such as"),
        (&["-s", "0"], 2, "at least one byte"),
        (&["-s", "15E", "-o", "15E"], 2, "overflow"),
        (&["-d", "gpu"], 2, "such as 0, or sim"),
        (&["--backend", "mmap"], 2, "not gdrcopy, driver or sim"),
        (&["-d", "0", "--backend", "sim"], 2, "only with each other"),
        (&["-d", "sim", "--window", "4K"], 2, "less than one GPU page"),
        (&["-d", "sim", "-s", "17G"], 1, "fits the GPU"),
        (&["-d", "0"], 1, "no NVIDIA GPU"),
    ];
    for (flags, status, message) in cases {
        let output = run(&[&["copybw"], flags].concat());
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(status) && said.contains(message) && output.stdout.is_empty(),
            "{flags:?}: {said}"
        );
    }
}

#[test]
fn copylat_and_apiperf_report_each_size() {
    let report = json(&["copylat", "-d", "sim", "-s", "100", "--window", "1M"]);
    assert_eq!(names(&report, "write"), ["window", "window-flushed", "auto", "auto-cold"].repeat(2));
    assert!(report["results"].as_array().unwrap().iter().all(|row| row["micros"].as_f64().unwrap() > 0.0));

    let report = json(&["apiperf", "-d", "sim", "--window", "1M"]);
    let maps = report["results"].as_array().unwrap().iter().filter(|row| row["name"] == "map");
    assert_eq!(maps.map(|row| &row["bytes"]).collect::<Vec<_>>(), [64 << 10, 256 << 10, 1 << 20]);
}
