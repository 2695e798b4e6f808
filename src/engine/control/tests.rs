use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;

use super::state::Control;
use crate::Config;
use crate::engine::Engine;

/// Three ranks, of which the first has finished collective 1 and then failed. The others are still inside it.
fn after_a_failure_that_spares_a_call(engines: &[Engine]) -> [Arc<Control>; 3] {
    let world = [0, 1, 2].map(|rank| engines[rank].control.clone());
    for control in &world {
        control.enter();
    }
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

#[test]
fn a_call_does_not_end_before_the_watchers_know_while_another_thread_is_telling_them() {
    let engines = Engine::local(vec![Config::new().resolve().unwrap()]).unwrap();
    let control = &engines[0].control;
    let slow_teller = Arc::new(Barrier::new(2));
    let has_been_told = Arc::new(AtomicBool::new(false));
    control.on_failure({
        let slow_teller = slow_teller.clone();
        let has_been_told = has_been_told.clone();
        let caller = thread::current().id();
        move |_| {
            if thread::current().id() != caller {
                // The other thread says that it is inside the watcher, and stays there until the call has ended.
                slow_teller.wait();
                slow_teller.wait();
            }
            has_been_told.store(true, Ordering::Relaxed);
        }
    });
    let was_told_in_time = thread::scope(|scope| {
        scope.spawn(|| control.fail_from_outside(control.aborted("first")));
        slow_teller.wait();
        control.fail_in(control.aborted("second"), Some(&"barrier"));
        let was_told = has_been_told.load(Ordering::Relaxed);
        slow_teller.wait();
        was_told
    });
    assert!(was_told_in_time);
}
