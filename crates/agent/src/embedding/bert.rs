//! BERT's encoder, with the mean of its last layer as a sentence's vector.

use std::ops::Range;

use ndarray::{Array1, Array2, Axis, s};
use serde::Deserialize;

use super::weights::Weights;

/// The length that sentence-transformers cuts its small models' input to.
const MOST_PIECES: usize = 256;

#[derive(Deserialize)]
pub(super) struct Shape {
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: usize,
    layer_norm_eps: f32,
}

pub(super) struct Bert {
    weights: Weights,
    /// What each position adds to its piece.
    positions: Array2<f32>,
    norm: Norm,
    layers: Vec<Layer>,
    heads: usize,
}

struct Layer {
    query: Linear,
    key: Linear,
    value: Linear,
    mixed: Linear,
    mixed_norm: Norm,
    widened: Linear,
    narrowed: Linear,
    norm: Norm,
}

struct Linear(Array2<f32>, Array1<f32>);
struct Norm(Array1<f32>, Array1<f32>, f32);

impl Bert {
    pub(super) fn new(shape: &Shape, weights: Weights) -> Result<Self, String> {
        let (width, wide, heads) = (shape.hidden_size, shape.intermediate_size, shape.num_attention_heads);
        if width == 0 || heads == 0 || width % heads != 0 || shape.max_position_embeddings < 2 {
            return Err("config.json does not describe a BERT model".to_owned());
        }
        let linear = |name: String, (outputs, inputs)| {
            let matrix = weights.matrix(&format!("{name}.weight"), (outputs, inputs))?;
            Ok::<_, String>(Linear(matrix, weights.vector(&format!("{name}.bias"), outputs)?))
        };
        let norm = |name: String| {
            let part = |part| weights.vector(&format!("{name}.LayerNorm.{part}"), width);
            Ok::<_, String>(Norm(part("weight")?, part("bias")?, shape.layer_norm_eps))
        };
        let layer = |number| {
            let name = |part| format!("encoder.layer.{number}.{part}");
            Ok::<_, String>(Layer {
                query: linear(name("attention.self.query"), (width, width))?,
                key: linear(name("attention.self.key"), (width, width))?,
                value: linear(name("attention.self.value"), (width, width))?,
                mixed: linear(name("attention.output.dense"), (width, width))?,
                mixed_norm: norm(name("attention.output"))?,
                widened: linear(name("intermediate.dense"), (wide, width))?,
                narrowed: linear(name("output.dense"), (width, wide))?,
                norm: norm(name("output"))?,
            })
        };
        let positions = weights
            .matrix("embeddings.position_embeddings.weight", (shape.max_position_embeddings, width))?
            + weights.row("embeddings.token_type_embeddings.weight", 0, width)?;
        let layers = (0..shape.num_hidden_layers).map(layer).collect::<Result<_, _>>()?;
        Ok(Self { positions, norm: norm("embeddings".to_owned())?, layers, heads, weights })
    }

    /// Bytes that training changes.
    pub(super) fn fingerprint(&self) -> &[u8] {
        let norm = self.layers.last().map_or(&self.norm, |layer| &layer.norm);
        bytemuck::cast_slice(norm.1.as_slice().unwrap_or_default())
    }

    pub(super) fn longest(&self) -> usize {
        self.positions.nrows().min(MOST_PIECES)
    }

    /// All sentences share one matrix, with no padding, since only attention must keep them apart.
    pub(super) fn encode(&self, sentences: &[Vec<usize>]) -> Result<Vec<Vec<f32>>, String> {
        let (width, mut spans) = (self.positions.ncols(), Vec::new());
        let mut states = Array2::zeros((0, width));
        for sentence in sentences {
            spans.push(states.nrows()..states.nrows() + sentence.len());
            for (piece, position) in sentence.iter().zip(self.positions.rows()) {
                let row = self.weights.row("embeddings.word_embeddings.weight", *piece, width)? + position;
                states.push_row(row.view()).map_err(|error| error.to_string())?;
            }
        }
        let states = self.layers.iter().fold(self.norm.apply(states), |states, layer| {
            let states = layer.mixed_norm.apply(layer.mixed.apply(&layer.attend(&states, &spans, self.heads)) + states);
            let widened =
                layer.widened.apply(&states).mapv_into(|x| 0.5 * x * (1.0 + libm::erff(x / std::f32::consts::SQRT_2)));
            layer.norm.apply(layer.narrowed.apply(&widened) + states)
        });
        Ok(spans.into_iter().map(|span| states.slice(s![span, ..]).sum_axis(Axis(0)).to_vec()).collect())
    }
}

impl Layer {
    fn attend(&self, states: &Array2<f32>, spans: &[Range<usize>], heads: usize) -> Array2<f32> {
        let [queries, keys, values] = [&self.query, &self.key, &self.value].map(|linear| linear.apply(states));
        let (mut attended, width) = (Array2::zeros(states.raw_dim()), states.ncols() / heads);
        for (span, head) in spans.iter().flat_map(|span| (0..heads).map(move |head| (span, head))) {
            let part = s![span.clone(), head * width..(head + 1) * width];
            let mut shares = queries.slice(part).dot(&keys.slice(part).t()) / (width as f32).sqrt();
            for mut row in shares.rows_mut() {
                let most = row.fold(f32::MIN, |most, score| most.max(*score));
                row.mapv_inplace(|score| (score - most).exp());
                row /= row.sum();
            }
            attended.slice_mut(part).assign(&shares.dot(&values.slice(part)));
        }
        attended
    }
}

impl Linear {
    fn apply(&self, states: &Array2<f32>) -> Array2<f32> {
        states.dot(&self.0.t()) + &self.1
    }
}

impl Norm {
    fn apply(&self, mut states: Array2<f32>) -> Array2<f32> {
        for mut row in states.rows_mut() {
            row -= row.sum() / row.len() as f32;
            row /= (row.dot(&row) / row.len() as f32 + self.2).sqrt();
        }
        states * &self.0 + &self.1
    }
}
