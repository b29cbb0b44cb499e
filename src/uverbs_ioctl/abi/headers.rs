//! Compares every declared struct and constant with the system's uapi headers.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::{Struct, cm, cq, dma_buf, flow, ioctl, mlx5, qp, rss, verbs};

type Declarations = (
    &'static str,
    &'static [Struct],
    &'static [(&'static str, u64)],
);

const MODULES: [Declarations; 9] = [
    ("cm.rs", cm::STRUCTS, cm::CONSTANTS),
    ("cq.rs", cq::STRUCTS, cq::CONSTANTS),
    ("dma_buf.rs", &[], dma_buf::CONSTANTS),
    ("flow.rs", flow::STRUCTS, &[]),
    ("ioctl.rs", ioctl::STRUCTS, ioctl::CONSTANTS),
    ("mlx5.rs", mlx5::STRUCTS, mlx5::CONSTANTS),
    ("qp.rs", qp::STRUCTS, qp::CONSTANTS),
    ("rss.rs", rss::STRUCTS, rss::CONSTANTS),
    ("verbs.rs", verbs::STRUCTS, verbs::CONSTANTS),
];

const HEADERS: [&str; 8] = [
    "ib_user_ioctl_cmds",
    "ib_user_ioctl_verbs",
    "ib_user_verbs",
    "mlx5-abi",
    "mlx5_user_ioctl_cmds",
    "mlx5_user_ioctl_verbs",
    "rdma_user_cm",
    "rdma_user_ioctl_cmds",
];

/// Structs that later kernels lengthen. Linux takes the shorter form for ever.
const GROWING: [&str; 2] = [
    "mlx5_ib_query_device_resp",
    "ib_uverbs_ex_query_device_resp",
];

/// A C expression, and the value that our declarations give it.
fn expectations() -> Vec<(String, u64)> {
    let mut expected = vec![("MLX5_LIB_CAP_4K_UAR".to_owned(), mlx5::LIBRARY_4K_UAR)];
    for (_, structs, constants) in MODULES {
        expected.extend(
            constants
                .iter()
                .map(|&(name, value)| (name.to_owned(), value)),
        );
        for Struct {
            c_name,
            size,
            fields,
        } in structs
        {
            expected.push(if GROWING.contains(c_name) {
                (format!("sizeof(struct {c_name}) >= {size}"), 1)
            } else {
                (format!("sizeof(struct {c_name})"), *size as u64)
            });
            // Later kernels give reserved fields new names; their neighbours pin them down.
            for (field, offset, size) in fields.iter().filter(|field| !field.0.contains("reserved"))
            {
                let field = field.trim_start_matches("r#");
                expected.push((
                    format!("offsetof(struct {c_name}, {field})"),
                    *offset as u64,
                ));
                expected.push((
                    format!("sizeof(((struct {c_name} *)0)->{field})"),
                    *size as u64,
                ));
            }
        }
    }
    expected
}

#[test]
fn structs_and_constants_equal_the_system_headers() {
    let expected = expectations();
    let mut source = String::from("#include <stddef.h>\n#include <stdio.h>\n");
    source.extend(HEADERS.map(|header| format!("#include <rdma/{header}.h>\n")));
    source.push_str("int main(void) {\n");
    source.extend(
        expected
            .iter()
            .map(|(c, _)| format!("printf(\"%llu\\n\", (unsigned long long)({c}));\n")),
    );
    source.push_str("}\n");

    let directory = tempfile::tempdir().unwrap();
    let (c_file, program) = (directory.path().join("abi.c"), directory.path().join("abi"));
    fs::write(&c_file, source).unwrap();
    let compiler = Command::new("cc")
        .arg(&c_file)
        .arg("-o")
        .arg(&program)
        .output();
    let compiler = compiler.expect("this test needs a C compiler named cc");
    let errors = String::from_utf8_lossy(&compiler.stderr);
    assert!(
        compiler.status.success(),
        "this test needs the headers of Linux 6.1 or later:\n{errors}"
    );

    let output = String::from_utf8(Command::new(program).output().unwrap().stdout).unwrap();
    assert_eq!(output.lines().count(), expected.len());
    let differences: Vec<_> = (expected.iter().zip(output.lines()))
        .filter(|((_, ours), theirs)| ours.to_string() != *theirs)
        .map(|((c, ours), theirs)| format!("{c} is {theirs}, but we have {ours}"))
        .collect();
    assert!(differences.is_empty(), "{differences:#?}");
}

#[test]
fn no_declaration_escapes_the_comparison() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/uverbs_ioctl/abi");
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if name == "mod.rs" || name == "headers.rs" {
            continue;
        }
        let module = MODULES.iter().find(|module| module.0 == name);
        let (_, _, constants) = module.unwrap_or_else(|| panic!("add {name} to MODULES"));
        let source = fs::read_to_string(entry.path()).unwrap();
        assert!(
            !source.contains("repr("),
            "{name} must declare structs through structs!"
        );
        assert_eq!(
            source.contains("constants!"),
            !constants.is_empty(),
            "{name}"
        );
    }
}
