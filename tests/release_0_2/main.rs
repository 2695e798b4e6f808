//! Programs that were written for release 0.2.0 keep working.
//!
//! `program.rs`, `program.py` and the drop-in's `release_0_2.c` pass on that release, and `public-api.txt` is its
//! listing. If one of the programs fails, mend the library and leave the program as it is.

mod program;

#[test]
fn the_rust_program_still_works() {
    program::main().unwrap();
}
