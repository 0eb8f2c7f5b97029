//! Reads tensors from a safetensors file one at a time, since half of a small model is a table that is hardly read.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use ndarray::{Array1, Array2};
use serde::Deserialize;

const LARGEST_HEADER: u64 = 16 << 20;
const FLOAT_BYTES: u64 = 4;

pub(super) struct Weights {
    file: File,
    tensors: HashMap<String, Tensor>,
    /// Where the tensors' bytes start, and where they end.
    data: (u64, u64),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tensor {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: (u64, u64),
}

impl Weights {
    pub(super) fn open(path: &Path) -> Result<Self, String> {
        let read = || {
            let (file, mut length) = (File::open(path)?, [0; 8]);
            file.read_exact_at(&mut length, 0)?;
            let mut header = vec![0; u64::from_le_bytes(length).min(LARGEST_HEADER) as usize];
            file.read_exact_at(&mut header, 8)?;
            let data = (8 + header.len() as u64, file.metadata()?.len());
            Ok::<_, std::io::Error>(Self { tensors: serde_json::from_slice(&header)?, file, data })
        };
        read().map_err(|error| format!("{}: {error}", super::WEIGHTS_FILE))
    }

    pub(super) fn vector(&self, name: &str, length: usize) -> Result<Array1<f32>, String> {
        self.floats(name, |shape| shape == [length], (0, length)).map(Array1::from)
    }

    pub(super) fn matrix(&self, name: &str, (rows, columns): (usize, usize)) -> Result<Array2<f32>, String> {
        let floats = self.floats(name, |shape| shape == [rows, columns], (0, rows.saturating_mul(columns)))?;
        Array2::from_shape_vec((rows, columns), floats).map_err(|error| error.to_string())
    }

    pub(super) fn row(&self, name: &str, row: usize, width: usize) -> Result<Array1<f32>, String> {
        let has_row = |shape: &[usize]| matches!(shape, [rows, columns] if row < *rows && *columns == width);
        self.floats(name, has_row, (row.saturating_mul(width), width)).map(Array1::from)
    }

    fn floats(
        &self,
        name: &str,
        fits: impl Fn(&[usize]) -> bool,
        (skip, count): (usize, usize),
    ) -> Result<Vec<f32>, String> {
        let tensor = self.tensors.get(name).filter(|tensor| tensor.dtype == "F32" && fits(&tensor.shape));
        let tensor = tensor.ok_or_else(|| format!("it has no 32-bit {name} of the shape that config.json gives"))?;
        let bytes = |floats: usize| (floats as u64).saturating_mul(FLOAT_BYTES);
        let start = self.data.0.saturating_add(tensor.data_offsets.0).saturating_add(bytes(skip));
        if start.saturating_add(bytes(count)) > self.data.1 {
            return Err(format!("{} is cut short", super::WEIGHTS_FILE));
        }
        let mut floats = vec![0f32; count];
        self.file.read_exact_at(bytemuck::cast_slice_mut(&mut floats), start).map_err(|error| error.to_string())?;
        Ok(floats)
    }
}
