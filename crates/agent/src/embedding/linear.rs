//! A layer's weights, multiplied as they are read from the file. The model takes no memory, and no time to load.

use ndarray::{Array1, Array2};
use rayon::prelude::*;
use rten_gemm::{GemmExecutor, GemmInputA, GemmInputB, GemmOptions};
use rten_tensor::Matrix;

use super::weights::{Place, Weights};

/// So many stay in a core's cache between being read and being used.
const ROWS_READ_TOGETHER: usize = 48;

pub(super) struct Linear {
    matrix: Place,
    bias: Array1<f32>,
}

impl Linear {
    pub(super) fn new(weights: &Weights, name: &str, (outputs, inputs): (usize, usize)) -> Result<Self, String> {
        let matrix = weights.place(&format!("{name}.weight"), &[outputs, inputs])?;
        Ok(Self { matrix, bias: weights.vector(&format!("{name}.bias"), outputs)? })
    }

    /// Each piece of text is a column, in the states and in the result.
    pub(super) fn apply(&self, weights: &Weights, states: &Array2<f32>) -> Result<Array2<f32>, String> {
        let ((inputs, pieces), gemm) = (states.dim(), GemmExecutor::<f32>::default());
        let states = gemm.prepack_b(Matrix::from_data([inputs, pieces], states.as_slice().unwrap_or_default()));
        let mut result: Vec<f32> = self.bias.iter().flat_map(|bias| std::iter::repeat_n(*bias, pieces)).collect();
        let blocks = result.par_chunks_mut(ROWS_READ_TOGETHER * pieces).enumerate();
        blocks.try_for_each_init(Vec::new, |block, (number, sums)| {
            let rows = sums.len() / pieces;
            block.resize(rows * inputs, 0.0);
            weights.read(self.matrix, number * ROWS_READ_TOGETHER * inputs, block)?;
            let block = GemmInputA::Unpacked(Matrix::from_data([rows, inputs], block.as_slice()));
            let adding = GemmOptions { beta: 1.0, ..GemmOptions::default() };
            gemm.gemm(sums, block, GemmInputB::Packed(&states), adding).map_err(|error| error.to_string())
        })?;
        Array2::from_shape_vec((self.bias.len(), pieces), result).map_err(|error| error.to_string())
    }
}
