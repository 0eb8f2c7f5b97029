//! Reads from a safetensors file just the numbers that are wanted.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use ndarray::{Array1, Array2};
use serde::Deserialize;

const MAX_HEADER_BYTES: u64 = 16 << 20;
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

/// Where in the file a tensor's bytes start, and where they end.
#[derive(Clone, Copy)]
pub(super) struct Place(u64, u64);

impl Weights {
    pub(super) fn open(path: &Path) -> Result<Self, String> {
        let read = || {
            let (file, mut length) = (File::open(path)?, [0; 8]);
            file.read_exact_at(&mut length, 0)?;
            let mut header = vec![0; u64::from_le_bytes(length).min(MAX_HEADER_BYTES) as usize];
            file.read_exact_at(&mut header, 8)?;
            let data = (8 + header.len() as u64, file.metadata()?.len());
            Ok::<_, std::io::Error>(Self { tensors: serde_json::from_slice(&header)?, file, data })
        };
        read().map_err(|error| format!("{}: {error}", super::WEIGHTS_FILE))
    }

    pub(super) fn place(&self, name: &str, shape: &[usize]) -> Result<Place, String> {
        let tensor = self.tensors.get(name).filter(|tensor| tensor.dtype == "F32" && tensor.shape == shape);
        let tensor = tensor.ok_or_else(|| format!("it has no 32-bit {name} of the shape that config.json gives"))?;
        let start = self.data.0.saturating_add(tensor.data_offsets.0);
        let end =
            start.saturating_add(shape.iter().fold(FLOAT_BYTES, |bytes, side| bytes.saturating_mul(*side as u64)));
        if end <= self.data.1 { Ok(Place(start, end)) } else { Err(format!("{} is cut short", super::WEIGHTS_FILE)) }
    }

    pub(super) fn vector(&self, name: &str, length: usize) -> Result<Array1<f32>, String> {
        self.row(self.place(name, &[length])?, 0, length)
    }

    pub(super) fn matrix(&self, name: &str, (rows, columns): (usize, usize)) -> Result<Array2<f32>, String> {
        let floats = self.row(self.place(name, &[rows, columns])?, 0, rows * columns)?;
        floats.into_shape_with_order((rows, columns)).map_err(|error| error.to_string())
    }

    pub(super) fn row(&self, table: Place, row: usize, width: usize) -> Result<Array1<f32>, String> {
        let mut floats = vec![0.0; width];
        self.read(table, row * width, &mut floats).map(|()| floats.into())
    }

    pub(super) fn read(&self, Place(start, end): Place, skip: usize, floats: &mut [f32]) -> Result<(), String> {
        if start + (skip + floats.len()) as u64 * FLOAT_BYTES > end {
            return Err("vocab.txt has more pieces than the model".to_owned());
        }
        let at = start + skip as u64 * FLOAT_BYTES;
        self.file.read_exact_at(bytemuck::cast_slice_mut(floats), at).map_err(|error| error.to_string())
    }
}
