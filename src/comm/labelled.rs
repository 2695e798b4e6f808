//! Views of a communicator whose calls carry a label, and the statistics that are kept by label.

use std::ops::Deref;

use super::Communicator;
use super::stats::Stats;

/// A [`Communicator`] whose calls carry a label, from [`Communicator::labelled`]. Dropping it does nothing.
#[derive(Debug)]
pub struct Labelled<'a> {
    view: Communicator,
    _parent: &'a Communicator,
}

impl Communicator {
    /// Returns a view of this communicator whose calls carry `label`, and pair only with calls of the same label.
    ///
    /// If ranks make a call with different labels, the result is a mismatch that shows both. Other failures name the
    /// label too, and [statistics](Self::stats) are kept for each label.
    ///
    /// Labelling a view replaces its label, and `""` is no label. All of a communicator's calls stay in one order,
    /// whatever their labels. A new communicator that is made from a view has no label.
    ///
    /// ```
    /// # use nccl_stub::{Communicator, Config, Op};
    /// # let comm = Communicator::from_env(Config::new())?;
    /// let loss = comm.labelled("loss").all_reduce_value(0.25, Op::Avg)?;
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    pub fn labelled(&self, label: &str) -> Labelled<'_> {
        let dispatcher = self.dispatcher.clone();
        let account = self.dispatcher.ledger.account(label);
        Labelled { view: Self { dispatcher, account, is_view: true }, _parent: self }
    }
}

impl Deref for Labelled<'_> {
    type Target = Communicator;

    #[inline]
    fn deref(&self) -> &Communicator {
        &self.view
    }
}

impl Communicator {
    /// Returns this rank's statistics, for all labels. This communicates with nobody, and any thread may call it at any
    /// time.
    ///
    /// ```
    /// # let comm = nccl_stub::Communicator::from_env(nccl_stub::Config::new())?;
    /// comm.labelled("start").barrier()?;
    /// let stats = comm.stats();
    /// assert_eq!((stats.rows[0].operation, &*stats.rows[0].label, stats.rows[0].calls), ("barrier", "start", 1));
    /// println!("{stats}");
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    pub fn stats(&self) -> Stats {
        self.dispatcher.ledger.stats()
    }
}
