//! Programs that were written for release 0.1.0 keep working.
//!
//! `program.rs`, `program.py` and the drop-in's `release_0_1.c` pass on that release, and `public-api.txt` is its
//! listing. If one of them fails, mend the library and leave them as they are.

mod program;

#[test]
fn the_rust_program_still_works() {
    program::main().unwrap();
}
