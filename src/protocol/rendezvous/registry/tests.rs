use super::*;

/// Has `rank` of two ranks connect and apply. Its number also serves as its caller's id and its process's token.
fn apply(registry: &mut Registry<()>, now: Instant, rank: usize) {
    let applicant = Applicant {
        rank,
        ranks: 2,
        nonce: [rank as u8; _],
        process: rank as u64,
        is_survivor: false,
        always_encrypts: false,
        fingerprint: Default::default(),
        info: (),
    };
    registry.handle_connected(rank as CallerId);
    registry.handle_message(now, rank as CallerId, ClientMessage::Join(applicant));
}

#[test]
#[expect(clippy::disallowed_methods, reason = "an instant can only come from the clock")]
fn a_failed_rendezvous_stays_open_until_the_rank_that_runs_it_has_been_told() {
    let now = Instant::now();
    let terms = Terms { timeout: Duration::from_secs(60), process: Some(0), max_attached: 10, ..Terms::default() };
    let mut registry = Registry::new(now, terms);
    apply(&mut registry, now, 1);
    registry.handle_hang_up(now, 1);
    assert!(!registry.poll(now));

    apply(&mut registry, now, 0);
    assert!(registry.poll(now));
    let mut actions = std::iter::from_fn(|| registry.poll_action());
    assert!(
        actions.any(
            |action| matches!(action, RegistryAction::Send { to, message: ServerMessage::Failed(_) } if to == [0])
        )
    );
}
