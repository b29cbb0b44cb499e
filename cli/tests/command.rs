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

#[test]
fn ping_verifies_and_matches_every_message_on_both_link_types() {
    for (device, size, bytes) in [
        ("sim", "0", 0),
        (" SIM ", "64", 64),
        ("sim-ib", "16 KiB", 16384),
    ] {
        let ping = report(&["ping", "--device", device, "--count", "50", "--size", size]);
        let keys = [
            "simulated",
            "size",
            "round_trips",
            "payloads_verified",
            "matched_by_card",
        ];
        assert_eq!(
            json!(keys.map(|key| &ping[key])),
            json!([true, bytes, 50, 100, 100])
        );
        assert!(ping["round_trip_ns"]["p50"].as_u64() > Some(0));
    }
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
    assert_eq!(card["capabilities"]["max_tags"], 127);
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
fn selftest_passes_on_both_link_types_and_skips_only_raw_frames_on_infiniband() {
    for (device, skipped) in [("sim", &[][..]), ("sim-ib", &["raw-flow"])] {
        let selftest = report(&["selftest", "--device", device, "--timeout", "60"]);
        assert!(selftest["firmware"].is_string() && selftest["kernel"].is_string());
        let checks = selftest["checks"].as_array().unwrap();
        let not_passed: Vec<_> = checks
            .iter()
            .filter(|check| check["result"] != "pass")
            .map(|check| &check["name"])
            .collect();
        assert_eq!(json!(not_passed), json!(skipped), "{selftest}");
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
