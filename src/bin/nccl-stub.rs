//! The `nccl-stub` command.

fn main() -> std::process::ExitCode {
    let program = std::env::current_exe().unwrap_or_default();
    // `run --preload` looks for the drop-in beside the program.
    let drop_in_folder = program.parent().unwrap_or(&program);
    nccl_stub::cli::main(std::env::args_os(), drop_in_folder).into()
}
