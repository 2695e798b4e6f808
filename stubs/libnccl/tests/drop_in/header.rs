//! Generates the header's version and functions from the listing of entry points, and compares it with NVIDIA's.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use nccl_stub::abi::{INTERFACE_VERSION, Version};

use crate::program::{Program, nvidia_headers, output_of, package};

/// A type of the listing as C spells it, ready for a name to follow.
fn c_type(rust: &str) -> String {
    // `stringify!` is free to put spaces between any two tokens.
    let rust = &rust.replace(char::is_whitespace, "")[..];
    if let Some(target) = rust.strip_prefix("*mut") {
        return c_type(target) + "*";
    }
    if let Some(target) = rust.strip_prefix("*const") {
        return format!("const {}*", c_type(target));
    }
    let name = match rust {
        "usize" => "size_t",
        "ResultCode" => "ncclResult_t",
        "TypeCode" => "ncclDataType_t",
        "OpCode" => "ncclRedOp_t",
        "Residence" => "ncclScalarResidence_t",
        "NcclId" => "ncclUniqueId",
        "RawComm" => "ncclComm_t",
        "RawWindow" => "ncclWindow_t",
        "RawStream" => "cudaStream_t",
        "CommConfig" => "ncclConfig_t",
        "CallConfig" => "ncclCollConfig_t",
        "SimInfo" => "ncclSimInfo_t",
        other => other.strip_prefix("c_").expect(other),
    };
    format!("{name} ")
}

fn declaration(result: &str, symbol: &str, arguments: &[(&str, &str)]) -> String {
    let mut text = format!("{}{symbol}({}", c_type(result), if arguments.is_empty() { "void" } else { "" });
    for (index, (name, rust)) in arguments.iter().enumerate() {
        let argument = c_type(rust) + name;
        if index > 0 {
            text += if text.lines().last().unwrap().len() + argument.len() > 116 { ",\n    " } else { ", " };
        }
        text += &argument;
    }
    text + ");\n"
}

macro_rules! functions {
    ($($section:ident { $($name:ident $symbol:ident($($argument:ident: $type:ty),*) -> $result:ty;)* })*) => {
        fn functions(prefix: &str) -> String {
            [$($(declaration(
                stringify!($result),
                &format!("{prefix}{}", stringify!($symbol)),
                &[$((stringify!($argument), stringify!($type))),*],
            ),)*)*]
            .concat()
        }
    };
}
nccl_stub::nccl_entry_points!(functions);

fn with_part(header: &str, name: &str, part: &str) -> String {
    let opening = format!("/* generated: {name} */\n");
    let (before, rest) = header.split_once(&opening).unwrap();
    format!("{before}{opening}{part}{}", &rest[rest.find("/* end of generated */").unwrap()..])
}

#[test]
fn the_header_is_what_the_listing_generates() {
    let path = package().join("include/nccl.h");
    let header = fs::read_to_string(&path).unwrap();
    let Version { major, minor, patch } = INTERFACE_VERSION;
    let version = format!(
        "#define NCCL_MAJOR {major}\n#define NCCL_MINOR {minor}\n#define NCCL_PATCH {patch}\n\
         #define NCCL_VERSION_CODE {major}{minor:02}{patch:02}\n"
    );
    let twins = "\n/* The same again, for profilers that replace the names above. */\n";
    let generated = with_part(&header, "version", &version);
    let generated = with_part(&generated, "functions", &(functions("") + twins + &functions("p")));
    if env::var_os("NCCL_STUB_BLESS").is_some() {
        return fs::write(path, generated).unwrap();
    }
    assert!(header == generated, "include/nccl.h is out of date: its first lines say how to renew it");
}

#[test]
fn the_header_is_clean_c99_and_cpp() {
    let uses = "ncclConfig_t a = NCCL_CONFIG_INITIALIZER; ncclCollConfig_t b = NCCL_COLLCONFIG_INITIALIZER;\n";
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("uses.c");
    fs::write(&source, format!("#include <nccl_stub.h>\n{uses}")).unwrap();
    for language in [["-xc", "-std=c99"], ["-xc++", "-std=c++11"]] {
        let mut cc = Command::new("cc");
        cc.args(language).args(["-fsyntax-only", "-pedantic", "-Wall", "-Wextra", "-Werror", "-I"]);
        output_of(cc.arg(package().join("include")).arg(&source));
    }
}

/// The folder of NVIDIA's header for the release whose interface we offer.
pub fn of_our_version() -> PathBuf {
    let version = format!("#define NCCL_MINOR {}\n", INTERFACE_VERSION.minor);
    let is_ours = |folder: &PathBuf| fs::read_to_string(folder.join("nccl.h")).unwrap().contains(&version);
    nvidia_headers().into_iter().find(is_ours).expect("a wheel of our minor version")
}

#[test]
#[ignore = "needs NCCL's wheels, in the folders that NCCL_WHEELS lists"]
fn layouts_and_signatures_are_nvidias() {
    let nvidia = of_our_version();
    assert_eq!(Program::against("layout", &nvidia).run(&[]), Program::new("layout").run(&[]));

    // A declaration that differs from an earlier one is an error.
    let header = fs::read_to_string(package().join("include/nccl.h")).unwrap();
    let by_hand = &header[header.find("ncclResult_t ncclCommSuspend").unwrap()..header.rfind("#ifdef").unwrap()];
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("again.c");
    fs::write(&source, format!("#include <nccl.h>\n{}{by_hand}", functions(""))).unwrap();
    let mut cc = Command::new("cc");
    output_of(
        cc.args(["-fsyntax-only", "-I"]).arg(nvidia).arg("-I").arg(package().join("tests/c/no-toolkit")).arg(source),
    );
}
