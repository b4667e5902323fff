//! The benchmark of requests.

use serde_json::json;

use super::shell::{KEY_VARIABLE, Shell, expect_failure, results};
use crate::net::{Net, run_over};

run_over! {
    both: [it_checks_each_kind_of_work_and_leaves_the_key_file_alone],
    tcp: [it_shares_work_among_peers_and_names_bad_input],
}

fn it_checks_each_kind_of_work_and_leaves_the_key_file_alone(net: Net) {
    let shell = Shell::new(net);
    let line = format!(
        "netbw {} -d sim --window 4M -s 9M --blocks 300 --block 1001 --small 7 --rounds 1 --timeout 120 --transport {} --json",
        net.any_port(),
        net.transport()
    );
    let output = shell.command(&line).env_remove(KEY_VARIABLE).output();
    let summary = shell.json(&output.unwrap());
    let works = summary["works"].as_array().unwrap();
    let shapes = works
        .iter()
        .map(|work| json!([work["kind"], work["blocks"], work["block"]]));
    let expected = json!([
        ["bulk", 1, 9 << 20],
        ["scattered", 300, 1001],
        ["small", 1000, 7]
    ]);
    assert_eq!(json!(Vec::from_iter(shapes)), expected);
    assert_eq!(summary["simulated"], true);
    assert!(summary["owner"]["peak_mapped"].as_u64().unwrap() <= 4 << 20);
    assert!(!shell.key_file().exists());
}

fn it_shares_work_among_peers_and_names_bad_input(net: Net) {
    let shell = Shell::new(net);
    let run = |flags| {
        shell
            .command(&format!("netbw --transport tcp --rounds 1 {flags}"))
            .output()
            .unwrap()
    };
    let table = results(&run(
        "--no-gpu --peers 5 --only SCATTERED --blocks 23 --plaintext",
    ));
    assert!(
        table.starts_with("host memory, over tcp, not encrypted\npeers: 5;"),
        "{table}"
    );
    assert!(
        table.contains("scattered, 23 of 32.0 KiB") && !table.contains("bulk"),
        "{table}"
    );
    expect_failure(&run("--block 0"), 2, "at least one byte");
    expect_failure(&run("--blocks 3000000"), 2, "--blocks");
    expect_failure(&run("--no-gpu -s 15E"), 1, "cannot get");
}
