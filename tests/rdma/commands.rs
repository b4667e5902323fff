//! `gdr-window send` and `gdr-window recv`, as a user runs them.

use std::{
    fs,
    io::{BufRead, BufReader, Read},
    path::Path,
    process::{Command, Output, Stdio},
    thread,
    time::Duration,
};

use gdr_window::{MIB, rdma::Outgoing};
use rustix::process::Signal;
use serde_json::Value;

use crate::rig::{Process, Side, address, bytes, options};

const PROGRAM: &str = env!("CARGO_BIN_EXE_gdr-window");

fn command_of(program: &str, folder: &Path, line: &str) -> Command {
    let mut command = Command::new(program);
    command.args(line.split_whitespace()).current_dir(folder);
    command
}

fn command(folder: &Path, line: &str) -> Command {
    command_of(PROGRAM, folder, &format!("{line} -d sim"))
}

/// Runs `recv` with some flags, and `sender` once it listens.
fn receive<T>(folder: &Path, port: u16, flags: &str, sender: impl FnOnce() -> T) -> (Output, T) {
    listen(
        command(
            folder,
            &format!("recv {} --timeout 120 {flags}", address(port)),
        ),
        port,
        |_| sender(),
    )
}

fn listen<T>(mut command: Command, port: u16, sender: impl FnOnce(&Process) -> T) -> (Output, T) {
    let mut process = Process(
        command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    let mut notes = BufReader::new(process.0.stderr.take().unwrap());
    let mut first = String::new();
    notes.read_line(&mut first).unwrap();
    assert_eq!(first.trim(), format!("listening on {}", address(port)));
    let sent = sender(&process);
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    notes.read_to_end(&mut stderr).unwrap();
    process
        .0
        .stdout
        .take()
        .unwrap()
        .read_to_end(&mut stdout)
        .unwrap();
    (
        Output {
            status: process.0.wait().unwrap(),
            stdout,
            stderr,
        },
        sent,
    )
}

fn exchange(folder: &Path, port: u16, recv_flags: &str, send_flags: &str) -> [Output; 2] {
    let send = || {
        command(
            folder,
            &format!("send {} --timeout 120 {send_flags}", address(port)),
        )
        .output()
        .unwrap()
    };
    receive(folder, port, recv_flags, send).into()
}

#[track_caller]
fn results(output: &Output) -> String {
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout.clone()).unwrap()
}

#[track_caller]
fn expect_failure(output: &Output, status: i32, words: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(status) && stderr.contains(words) && output.stdout.is_empty(),
        "{stderr}"
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn a_file_and_a_pattern_arrive() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let content = bytes(0..9 * MIB + 5);
    fs::write(folder.join("in"), &content).unwrap();
    let outputs = exchange(
        folder,
        7521,
        "--output out --window 6M -o 3 --json",
        "--input in --mode Staged --json",
    );
    let [received, sent] =
        outputs.map(|output| serde_json::from_str::<Value>(&results(&output)).unwrap());
    assert!(fs::read(folder.join("out")).unwrap() == content);
    assert_eq!(
        (&received["path"], &sent["path"]),
        (&"pointer".into(), &"gpu-ring".into())
    );
    assert_eq!(
        (&received["verified"], &received["crc32"]),
        (&true.into(), &sent["crc32"])
    );
    assert!(received["peak_mapped"].as_u64().unwrap() <= 6 * MIB);
    let foreseen: Value = serde_json::from_str(&results(
        &command(folder, "doctor --json").output().unwrap(),
    ))
    .unwrap();
    assert_eq!(
        foreseen["send"]["detail"],
        "it chooses among these paths: pointer, gpu-ring, host-ring"
    );

    let [received, sent] = exchange(folder, 7522, "", "-s 5M -o 77").map(|output| results(&output));
    assert!(
        received.contains("equal to the sender's") && sent.contains("GB/s (simulated)"),
        "{received}{sent}"
    );

    fs::write(folder.join("in"), "").unwrap();
    for output in exchange(folder, 7523, "--output out", "--input in") {
        results(&output);
    }
    assert_eq!(fs::read(folder.join("out")).unwrap(), b"");
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn a_failure_leaves_the_output_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("out"), "precious").unwrap();
    for output in exchange(folder, 7524, "--output out -s 1M", "-s 2M") {
        expect_failure(
            &output,
            1,
            "offers 2097152 bytes, but the receiver expects 1048576",
        );
    }
    let [received, sent] = exchange(folder, 7525, "--output out --max-size 1M", "-s 2M");
    expect_failure(&received, 1, "raise --max-size");
    expect_failure(&sent, 1, "the peer has closed the connection");

    let (received, _) = receive(folder, 7526, "--output out", || {
        let side = Side::new(MIB, 0, 100);
        let wrong_checksum = Outgoing::new().tag(u64::from_be_bytes(*b"FILE1234"));
        options()
            .connect(&side.gpu, address(7526))
            .unwrap()
            .send_with(&side.buffer, 0..100, wrong_checksum)
            .unwrap()
    });
    expect_failure(&received, 1, "but the sender's had 31323334");

    let send_unchecked = || {
        options()
            .connect_from_host(address(7555))
            .unwrap()
            .send_bytes(b"no checksum")
    };
    let (received, sent) = receive(folder, 7555, "--output out", send_unchecked);
    expect_failure(&received, 1, "the sender gives no checksum");
    assert!(sent.is_err());
    assert_eq!(fs::read_to_string(folder.join("out")).unwrap(), "precious");
    assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn standard_output_gets_only_the_data() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("in"), "data").unwrap();
    let [received, _] = exchange(folder, 7556, "--output /proc/self/fd/1", "--input in");
    assert_eq!(results(&received), "data");
    assert!(String::from_utf8_lossy(&received.stderr).contains("equal to the sender's"));

    fs::write(folder.join("log"), "earlier ").unwrap();
    let mut appending = command_of("sh", folder, "-c");
    let line = format!(
        "exec \"$0\" recv {} -d sim --timeout 120 --output /proc/self/fd/1 >>log",
        address(7557)
    );
    appending.args([&line, PROGRAM]);
    let send = |_: &_| {
        command(folder, &format!("send {} --input in", address(7557)))
            .output()
            .unwrap()
    };
    results(&listen(appending, 7557, send).0);
    assert_eq!(
        fs::read_to_string(folder.join("log")).unwrap(),
        "earlier data"
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn sigterm_while_saving_leaves_the_old_file_or_the_new_one_and_no_part() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    fs::write(folder.join("out"), "precious").unwrap();
    let files = || fs::read_dir(folder).unwrap().count();
    let len = || fs::metadata(folder.join("out")).unwrap().len();
    let recv = command(
        folder,
        &format!("recv {} --timeout 120 --output out", address(7558)),
    );
    listen(recv, 7558, |recv| {
        let mut send = command(
            folder,
            &format!("send {} --timeout 120 -s 32M", address(7558)),
        );
        let mut sender = Process(send.stdout(Stdio::null()).spawn().unwrap());
        while files() == 1
            && len() == 8
            && sender
                .0
                .try_wait()
                .unwrap()
                .is_none_or(|status| status.success())
        {
            thread::sleep(Duration::from_millis(2));
        }
        recv.signal(Signal::TERM);
    });
    assert!(files() == 1 && [8, 32 * MIB].contains(&len()));
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn recv_listens_on_its_address_alone() {
    let folder = Path::new(".");
    let port = address(7527).port();
    let second = |verb| {
        Command::new("ip")
            .args(["addr", verb, "192.0.2.2/24", "dev", "rd0"])
            .status()
            .unwrap()
    };
    assert!(second("add").success());
    let (received, [astray, sent]) = receive(folder, port, "", || {
        [2, 1].map(|host| {
            command(folder, &format!("send 192.0.2.{host}:{port} -s 1K"))
                .output()
                .unwrap()
        })
    });
    assert!(second("del").success());
    expect_failure(&astray, 1, "nothing listens there");
    assert!(
        results(&received).starts_with("received 1.0 KiB")
            && results(&sent).starts_with("sent 1.0 KiB")
    );
    expect_failure(
        &command(folder, "recv 192.0.2.2").output().unwrap(),
        1,
        "cannot listen on 192.0.2.2:7471",
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run .ci/rdma"]
fn recv_keeps_serving_past_silent_and_failing_senders_until_it_is_interrupted() {
    let folder = tempfile::tempdir().unwrap();
    let content = bytes(0..3 * MIB + 5);
    let port = 7554;
    let folder = folder.path();
    fs::write(folder.join("in"), &content).unwrap();
    fs::write(
        folder.join("hosts"),
        "127.0.0.1 localhost\n192.0.2.1 node7\n",
    )
    .unwrap();
    let flags = "--keep-serving --output-dir out --max-size 4M --mode Host --json --timeout 120";
    let (received, ()) = listen(
        command(folder, &format!("recv {} {flags}", address(port))),
        port,
        |recv| {
            let _silent = options().connect_from_host(address(port)).unwrap();
            let too_long = command(folder, &format!("send {} -s 5M", address(port)))
                .output()
                .unwrap();
            expect_failure(&too_long, 1, "the peer has closed the connection");

            // This sender has no GPU, and a list of hosts of its own.
            let send = format!(
                "mount --bind hosts /etc/hosts && exec \"$0\" send Node7:{port} --input in --source 192.0.2.1 --tos 106"
            );
            let sent = command_of("unshare", folder, "--mount sh -c")
                .args([&send, PROGRAM])
                .output()
                .unwrap();
            assert!(
                results(&sent).contains("device  host memory\npath    host-ring"),
                "{sent:?}"
            );

            let mut sender = options().connect_from_host(address(port)).unwrap();
            for bytes in [&b"second"[..], b"third"] {
                let tag = u64::from_be_bytes(*b"FILE\0\0\0\0") | u64::from(crc32fast::hash(bytes));
                sender
                    .send_from(bytes, bytes.len() as u64, Outgoing::new().tag(tag))
                    .unwrap();
            }
            recv.signal(Signal::INT);
        },
    );
    assert!(String::from_utf8_lossy(&received.stderr).contains("raise --max-size"));
    let mut saved = Vec::new();
    for line in results(&received).lines() {
        let line: Value = serde_json::from_str(line).unwrap();
        assert_eq!([&line["path"], &line["nic"]], ["host-ring", "rxe0"]);
        let file = folder.join(line["file"].as_str().unwrap());
        saved.push((fs::read(file).unwrap(), line["verified"] == true));
    }
    saved.sort_by_key(|(bytes, _)| bytes.len());
    assert!(
        saved
            == [
                (b"third".into(), true),
                (b"second".into(), true),
                (content, true)
            ]
    );
    assert_eq!(fs::read_dir(folder.join("out")).unwrap().count(), 3);
}

#[test]
fn bad_input_is_named_before_any_device_is_needed() {
    let folder = tempfile::tempdir().unwrap();
    for (line, status, words) in [
        ("recv", 2, "IP[:PORT]"),
        ("recv 127.0.0.1:0", 2, "a port from 1"),
        ("recv 127.0.0.1 --timeout 0", 2, "number of seconds"),
        ("recv 127.0.0.1 --mode fast", 2, "staged"),
        ("recv 127.0.0.1 -s 15E -o 15E", 2, "add up to more"),
        (
            "recv 127.0.0.1 --output missing/file",
            1,
            "cannot write \"missing/file\"",
        ),
        (
            "recv 127.0.0.1 --output /proc/self/fd/2",
            1,
            "messages would mix with the data",
        ),
        ("recv 127.0.0.1 --traffic-class 256", 2, "from 0 to 255"),
        ("recv 127.0.0.1 --output-dir out", 2, "--keep-serving"),
        (
            "recv 127.0.0.1 --keep-serving --output out",
            2,
            "cannot be used with",
        ),
        ("send 127.0.1", 2, "host name or IP address"),
        ("send 127.0.0.1 --source 127.0.0.1:9", 2, "with no port"),
        ("send 127.0.0.1 --no-gpu", 2, "cannot be used with -d"),
        (
            "send 127.0.0.1 --input missing",
            1,
            "cannot read \"missing\"",
        ),
        ("send 127.0.0.1 --input .", 1, "not a regular file"),
        (
            "send 127.0.0.1 --input missing -s 1M",
            2,
            "cannot be used with",
        ),
    ] {
        expect_failure(
            &command(folder.path(), line).output().unwrap(),
            status,
            words,
        );
    }
}

#[test]
fn a_lone_receiver_says_what_it_lacks() {
    let output = command(Path::new("."), "recv 127.0.0.1:7528 --wait 0.1")
        .output()
        .unwrap();
    let has_rdma = Path::new("/dev/infiniband/rdma_cm").exists();
    expect_failure(
        &output,
        1,
        if has_rdma {
            "for a sender to connect"
        } else {
            "no RDMA device can be used"
        },
    );
}
