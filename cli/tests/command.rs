//! The command, run as a user runs it.

use std::process::{Command, Output};

use serde_json::{Value, json};

fn run(args: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_mlx5-direct"))
        .args(args)
        .output()
        .unwrap()
}

#[track_caller]
fn report(args: &[&str]) -> Value {
    let output = run(&[args, &["--json"]].concat());
    assert!(output.status.success(), "{output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn failure(args: &[&str]) -> String {
    let output = run(args);
    assert!(!output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

/// Each software card, and whether it matches tags.
const CARDS: [(&str, bool); 7] = [
    (" SIM ", false),
    ("sim-ib", true),
    ("sim:cx4lx", false),
    ("sim:cx5", false),
    ("Sim: CX6DX", false),
    ("sim:cx6-ib", true),
    ("sim:vf", false),
];

#[test]
fn ping_verifies_every_message_on_every_card_and_says_who_matched() {
    for (device, has_list) in CARDS {
        for (size, bytes) in [("0", 0), ("64", 64), ("16 KiB", 16384)] {
            let ping = report(&["ping", "--device", device, "--count", "50", "--size", size]);
            let keys = [
                "simulated",
                "size",
                "round_trips",
                "payloads_verified",
                "matched_by_card",
                "matched_in_software",
            ];
            let by_card = if has_list { 100 } else { 0 };
            assert_eq!(
                json!(keys.map(|key| &ping[key])),
                json!([true, bytes, 50, 100, by_card, 100 - by_card])
            );
            assert!(ping["round_trip_ns"]["p50"].as_u64() > Some(0));
        }
    }
    assert!(failure(&["ping", "--device", "sim:cx9"]).contains("cx6dx"));
}

#[test]
fn a_tagged_bench_says_who_matched() {
    for (device, has_list) in CARDS {
        let bench = report(&["bench", "lat", "-d", device, "--op", "tagged", "-n", "20"]);
        let count = |key: &str| bench["results"][0][key].as_u64().unwrap();
        assert_eq!(count("matched_by_card") + count("matched_in_software"), 44);
        assert_eq!(count("matched_by_card") > 0, has_list, "{bench}");
    }
}

#[test]
fn a_standard_error_that_nobody_reads_changes_no_exit_code() {
    for (args, code) in [
        (&["-vv", "ping", "-d", "sim", "-n", "1"][..], 0),
        (&["ping", "-d", "no-such-card"], 1),
        (&["ping", "--no-such-option"], 2),
    ] {
        let (_, unread) = std::io::pipe().unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_mlx5-direct"));
        let output = command.args(args).stderr(unread).output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{args:?}");
    }
}

#[test]
fn bad_usage_prints_an_object_too() {
    for args in [
        &["--json", "ping", "--count", "0"][..],
        &["pnig", "--json"],
        &["--json"],
    ] {
        let output = run(args);
        assert_eq!(output.status.code(), Some(2));
        assert!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["error"].is_string());
    }
}

#[test]
fn every_number_and_list_is_read_as_people_type_it() {
    let words = "bench rate -d sim -n 8 --depth 1k --batch 1e1 --op Send, read --size 8, 16";
    let words: Vec<_> = words.split(' ').chain(["--port", " 1"]).collect();
    let rows = &report(&words)["results"];
    let last = ["op", "size", "depth", "batch"].map(|key| &rows[3][key]);
    assert_eq!(json!(last), json!(["read", 16, 1000, 10]));
    let spaced = [
        "bench",
        "rate",
        "-d",
        "sim",
        "--op",
        "send, read",
        "--cpu",
        "0, 1, 2",
    ];
    assert!(failure(&spaced).contains("one CPU, or two"));
}

#[test]
fn text_says_that_the_card_is_simulated() {
    for args in [&["ping", "--count", "1"][..], &["devices"], &["doctor"]] {
        let output = run(&[args, &["--device", "sim"]].concat());
        assert!(
            String::from_utf8_lossy(&output.stdout).contains("simulated"),
            "{output:?}"
        );
    }
}

#[test]
fn a_missing_card_is_a_failure_that_names_the_software_card() {
    for command in ["ping", "devices"] {
        assert!(failure(&[command, "--device", "no-such-card"]).contains("--device sim"));
        let output = run(&[command, "--device", "no-such-card", "--json"]);
        assert!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["error"].is_string());
    }
    let doctor = run(&["doctor", "--device", "no-such-card"]);
    assert!(
        !doctor.status.success()
            && String::from_utf8_lossy(&doctor.stdout).contains("--device sim")
    );
}

#[test]
fn bad_numbers_are_refused_by_name() {
    for (option, value, cause) in [
        ("--size", "2GiB", "limit"),
        ("--size", "big", "4k"),
        ("--count", "0", "at least 1"),
        ("--port", "9", "port"),
    ] {
        let error = failure(&["ping", "--device", "sim", option, value]);
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn devices_shows_ports_gids_and_capabilities() {
    let card = &report(&["devices", "--device", "sim"])["devices"][0];
    let port = &card["ports"][0];
    assert_eq!(
        (&port["state"], &port["link_layer"]),
        (&json!("active"), &json!("Ethernet"))
    );
    assert!(
        port["gids"]
            .as_array()
            .unwrap()
            .iter()
            .any(|gid| gid["type"] == "RoCE v2")
    );
    assert_eq!(card["capabilities"]["max_tags"], 0);
}

#[test]
fn verbose_shows_control_path_calls() {
    let output = run(&["-v", "ping", "--device", "sim", "--count", "1"]);
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("created a QP"),
        "{output:?}"
    );
}

#[test]
fn bench_measures_every_operation_at_every_size() {
    for (kind, figure) in [
        ("lat", "/latency_ns/p99_99"),
        ("RATE", "/messages_per_second"),
        ("bw", "/gigabits_per_second"),
    ] {
        // 300 turns wrap the byte that marks a write's.
        let bench = report(&[
            "bench",
            kind,
            "-d",
            "sim",
            "--op",
            "send,write,read,tagged",
            "--size",
            "1,8k",
            "-n",
            "300",
            "--depth",
            "8",
        ]);
        assert_eq!(bench["simulated"], true);
        let rows = bench["results"].as_array().unwrap();
        let measured: Vec<_> = rows
            .iter()
            .map(|row| format!("{} {}", row["op"].as_str().unwrap(), row["size"]))
            .collect();
        assert_eq!(
            measured.join(", "),
            "send 1, send 8192, write 1, write 8192, read 1, read 8192, tagged 1, tagged 8192"
        );
        assert!(
            rows.iter()
                .all(|row| row.pointer(figure).and_then(Value::as_f64) > Some(0.0)),
            "{bench}"
        );
    }
}

#[test]
fn bench_refuses_what_it_cannot_run() {
    for (options, cause) in [
        (&["--batch", "200"][..], "--batch"),
        (&["--depth", "0"], "--depth"),
        (&["--depth", "4e9"], "--depth is 4000000000"),
        (&["--size", "2G"], "1 GiB"),
        (&["--size", "2k", "--inline", "2k"], "max_inline"),
        (&["--cpu", "100000"], "--cpu"),
        (&["--connect", "127.0.0.1"], "no other process"),
    ] {
        let error = failure(&[&["bench", "rate", "-d", "sim"], options].concat());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn bench_counts_frames_in_every_mode() {
    let frames = ["bench", "rate", "-d", "sim", "--op", "frames"];
    for mode in [&[][..], &["--stride", "256", "--compression"]] {
        let bench = report(&[&frames, mode].concat());
        let row = &bench["results"][0];
        assert_eq!((&row["size"], &row["lost"]), (&json!(64), &json!(0)));
        assert!(
            row["messages_per_second"].is_number() && row["sent_per_second"].as_f64() > Some(0.0)
        );
    }
    assert!(failure(&[&frames[..], &["--size", "8"]].concat()).contains("from 60"));
    assert!(failure(&[&frames[..], &["--stride", "100"]].concat()).contains("power of two"));
}

#[test]
fn selftest_passes_on_every_card_and_skips_only_what_it_lacks() {
    for (device, has_list) in CARDS {
        let selftest = report(&["selftest", "--device", device, "--timeout", "60"]);
        assert!(selftest["firmware"].is_string() && selftest["kernel"].is_string());
        for check in selftest["checks"].as_array().unwrap() {
            // Here the cards with a list are those on InfiniBand.
            let (key, lack) = if has_list {
                ("detail", "InfiniBand")
            } else {
                ("name", "tag-")
            };
            let excused = check[key].as_str().unwrap().contains(lack)
                && check["name"] != "tag-endpoint"
                || (device == "sim:cx4lx" || has_list) && check["name"] == "multi-packet"
                || device == "sim:cx4lx" && check["name"] == "dc"
                || has_list && check["name"] == "compression";
            assert!(
                check["result"] == "pass" || check["result"] == "skip" && excused,
                "{device}: {check}"
            );
        }
    }
}

#[test]
fn selftest_runs_only_what_is_named() {
    let selftest = report(&["selftest", "-d", "sim", "--only", "RC_Send, srq"]);
    let names: Vec<_> = selftest["checks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|check| &check["name"])
        .collect();
    assert_eq!(json!(names), json!(["rc-send", "srq"]));
    assert!(failure(&["selftest", "-d", "sim", "--only", "rc-sned"]).contains("rc-send"));
    // No GID has that index, so the check cannot connect.
    let broken = run(&["selftest", "-d", "sim", "--only", "rc-send", "--gid", "99"]);
    assert!(!broken.status.success() && String::from_utf8_lossy(&broken.stdout).contains("FAIL"));
}
