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
    /// A view with all the operations, whose calls pair only with calls of the same label.
    ///
    /// Calls with different labels are a mismatch that shows both. Other failures name the label too, and
    /// [statistics](Self::stats) are kept for each. A view's own label is replaced, and `""` is no label. Calls keep
    /// their one order whatever their labels, and communicators made from a view have none.
    ///
    /// ```
    /// # use nccl_stub::{Communicator, Config, Op};
    /// # let comm = Communicator::from_env(Config::new())?;
    /// let loss = comm.labelled("loss").all_reduce_value(0.25, Op::Avg)?;
    /// # Ok::<(), nccl_stub::Error>(())
    /// ```
    pub fn labelled(&self, label: &str) -> Labelled<'_> {
        let (dispatcher, account) = (self.dispatcher.clone(), self.dispatcher.ledger.account(label));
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
    /// This rank's statistics, for all labels. It communicates with nobody, and any thread may call it at any time.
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
