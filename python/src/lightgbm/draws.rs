//! Draws the rows that LightGBM's bagging and GOSS do, since it does not say which they are.

use nccl_stub::bytemuck;
use pyo3::prelude::*;

/// Each block of this many rows has its own generator, so that threads do not change the draws.
const BLOCK: usize = 1024;

/// Each method returns a byte for each row, which is 1 if the row is drawn.
#[pyclass(module = "nccl_stub._native")]
pub struct LightgbmDraws {
    states: Vec<u32>,
}

#[pymethods]
impl LightgbmDraws {
    #[new]
    fn new(seed: i32, rows: usize) -> Self {
        let blocks = rows.div_ceil(BLOCK) as u32;
        Self { states: (0..blocks).map(|block| seed.cast_unsigned().wrapping_add(block)).collect() }
    }

    /// Draws each row with the chance of its class.
    fn bag(&mut self, is_positive: &[u8], positive_chance: f64, negative_chance: f64) -> Vec<u8> {
        let chances = is_positive.iter().map(|&flag| if flag != 0 { positive_chance } else { negative_chance });
        chances.enumerate().map(|(row, chance)| u8::from(self.next(row) < chance)).collect()
    }

    /// Keeps the rows with the largest `sizes`, which are 32-bit floats, and draws from the others.
    /// Each of LightGBM's threads does so for its own rows.
    fn goss(&mut self, sizes: &[u8], top_rate: f64, other_rate: f64, threads: usize) -> Vec<u8> {
        let sizes: Vec<f32> = sizes.chunks_exact(size_of::<f32>()).map(bytemuck::pod_read_unaligned).collect();
        let rows_each = sizes.len().div_ceil(threads.max(1)).max(1).next_multiple_of(BLOCK);
        let mut is_drawn = Vec::with_capacity(sizes.len());
        for sizes in sizes.chunks(rows_each) {
            let top_rows = ((sizes.len() as f64 * top_rate) as usize).clamp(1, sizes.len());
            let (_, &mut threshold, _) = sizes.to_vec().select_nth_unstable_by(top_rows - 1, |a, b| b.total_cmp(a));
            let mut wanted = (sizes.len() as f64 * other_rate).trunc();
            // Ties at the threshold leave this above the true number, as they do in LightGBM.
            let mut others_left = (sizes.len() - top_rows) as f64;
            for &size in sizes {
                if size >= threshold {
                    is_drawn.push(1);
                    continue;
                }
                let is_chosen = self.next(is_drawn.len()) < wanted / others_left;
                is_drawn.push(u8::from(is_chosen));
                wanted -= f64::from(is_chosen);
                others_left -= 1.0;
            }
        }
        is_drawn
    }
}

impl LightgbmDraws {
    /// A number from 0 up to 1, with 15 bits of a linear congruential generator.
    fn next(&mut self, row: usize) -> f64 {
        let state = &mut self.states[row / BLOCK];
        *state = state.wrapping_mul(214_013).wrapping_add(2_531_011);
        f64::from((*state >> 16) & 0x7fff) / 32_768.0
    }
}
