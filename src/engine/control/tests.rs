use std::sync::Arc;

use super::state::Control;
use crate::Config;
use crate::engine::Engine;

/// Three ranks, of which the first has finished collective 1 and then failed. The others are still inside it.
fn after_a_failure_that_spares_a_call(engines: &[Engine]) -> [Arc<Control>; 3] {
    let world = [0, 1, 2].map(|rank| engines[rank].control.clone());
    world.iter().for_each(|control| _ = control.enter());
    world[0].complete(1);
    world[0].abort("first");
    assert!(world[1..].iter().all(|control| control.check(1).is_ok() && control.check(2).is_err()));
    world
}

#[test]
fn a_rank_that_gives_up_a_spared_call_frees_those_that_wait_for_it() {
    let engines = Engine::local(vec![Config::new().resolve().unwrap(); 3]).unwrap();
    let [_first, quitter, waiter] = after_a_failure_that_spares_a_call(&engines);
    quitter.abort("second");
    assert_eq!(waiter.check(1).unwrap_err().rank(), Some(0));
}

#[test]
fn a_rank_that_fails_after_a_spared_call_lets_the_others_finish_it() {
    let engines = Engine::local(vec![Config::new().resolve().unwrap(); 3]).unwrap();
    let [_first, finisher, waiter] = after_a_failure_that_spares_a_call(&engines);
    finisher.complete(1);
    finisher.abort("second");
    assert!(waiter.check(1).is_ok());
}
