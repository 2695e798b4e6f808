//! The `nccl-stub` command.

fn main() -> std::process::ExitCode {
    nccl_stub::cli::main(std::env::args_os()).into()
}
