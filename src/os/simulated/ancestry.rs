//! A pretend process has no descendants, so it shows them no marks.

use std::sync::Arc;

#[derive(Debug)]
pub(crate) struct Mark;

impl Mark {
    pub fn show(_label: &str) -> Option<Arc<Self>> {
        None
    }

    pub fn find_in_ancestors(_label: &str) -> Option<u32> {
        None
    }
}
