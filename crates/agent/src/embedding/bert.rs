//! The encoder of BERT or of MPNet, with the mean of its last layer as a sentence's vector.

use std::ops::Range;

use ndarray::{Array1, Array2, Axis, s};
use rten_simd::SimdUnaryOp;
use rten_vecmath::Gelu;
use serde::Deserialize;

use super::linear::Linear;
use super::weights::{Place, Weights};

/// The length that sentence-transformers cuts its small models' input to.
const MAX_PIECES: usize = 256;
/// MPNet keeps its first two positions for padding.
const MPNET_FIRST_POSITION: usize = 2;
const DISTANCE_BUCKETS: usize = 32;

#[derive(Deserialize)]
pub(super) struct Shape {
    #[serde(default)]
    model_type: String,
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: usize,
    layer_norm_eps: f32,
}

pub(super) struct Bert {
    shape: Shape,
    weights: Weights,
    words: Place,
    positions: Place,
    /// What BERT adds to every piece of a first sentence.
    segment: Array1<f32>,
    /// What MPNet adds to each head's attention, by how far apart two pieces are.
    distances: Option<Array2<f32>>,
    norm: Norm,
    layers: Vec<Layer>,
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

struct Norm(Array1<f32>, Array1<f32>, f32);

impl Shape {
    pub(super) fn is_mpnet(&self) -> bool {
        self.model_type == "mpnet"
    }
}

impl Bert {
    pub(super) fn new(shape: Shape, weights: Weights) -> Result<Self, String> {
        let (width, wide, heads) = (shape.hidden_size, shape.intermediate_size, shape.num_attention_heads);
        if width == 0 || wide == 0 || heads == 0 || width % heads != 0 || shape.max_position_embeddings < 4 {
            return Err("config.json does not describe a BERT or an MPNet model".to_owned());
        }
        let norm = |name: &str| {
            let part = |part| weights.vector(&format!("{name}.LayerNorm.{part}"), width);
            Ok::<_, String>(Norm(part("weight")?, part("bias")?, shape.layer_norm_eps))
        };
        let [query, key, value, mixed, mixed_norm] = match shape.is_mpnet() {
            true => [".attn.q", ".attn.k", ".attn.v", ".attn.o", ""],
            false => [".self.query", ".self.key", ".self.value", ".output.dense", ".output"],
        };
        let layer = |number| {
            let name = |part: &str| format!("encoder.layer.{number}.{part}");
            let attention = |part| Linear::new(&weights, &(name("attention") + part), (width, width));
            Ok::<_, String>(Layer {
                query: attention(query)?,
                key: attention(key)?,
                value: attention(value)?,
                mixed: attention(mixed)?,
                mixed_norm: norm(&(name("attention") + mixed_norm))?,
                widened: Linear::new(&weights, &name("intermediate.dense"), (wide, width))?,
                narrowed: Linear::new(&weights, &name("output.dense"), (width, wide))?,
                norm: norm(&name("output"))?,
            })
        };
        let table = |name, rows| weights.place(&format!("embeddings.{name}_embeddings.weight"), &[rows, width]);
        let distances = || weights.matrix("encoder.relative_attention_bias.weight", (DISTANCE_BUCKETS, heads));
        Ok(Self {
            words: table("word", shape.vocab_size)?,
            positions: table("position", shape.max_position_embeddings)?,
            segment: if shape.is_mpnet() {
                Array1::zeros(width)
            } else {
                weights.row(table("token_type", 2)?, 0, width)?
            },
            distances: shape.is_mpnet().then(distances).transpose()?,
            norm: norm("embeddings")?,
            layers: (0..shape.num_hidden_layers).map(layer).collect::<Result<_, _>>()?,
            weights,
            shape,
        })
    }

    /// Bytes that training changes.
    pub(super) fn fingerprint(&self) -> &[u8] {
        let norm = self.layers.last().map_or(&self.norm, |layer| &layer.norm);
        bytemuck::cast_slice(norm.1.as_slice().unwrap_or_default())
    }

    pub(super) fn longest(&self) -> usize {
        (self.shape.max_position_embeddings - MPNET_FIRST_POSITION).min(MAX_PIECES)
    }

    /// All sentences share one matrix, with no padding, since only attention must keep them apart.
    pub(super) fn encode(&self, sentences: &[Vec<usize>]) -> Result<Vec<Vec<f32>>, String> {
        let (width, weights, mut spans) = (self.shape.hidden_size, &self.weights, Vec::<Range<usize>>::new());
        let mut states = Array2::zeros((width, sentences.iter().map(Vec::len).sum()));
        let first_position = if self.shape.is_mpnet() { MPNET_FIRST_POSITION } else { 0 };
        for sentence in sentences {
            let start = spans.last().map_or(0, |span| span.end);
            spans.push(start..start + sentence.len());
            for (place, piece) in sentence.iter().enumerate() {
                let position = weights.row(self.positions, first_position + place, width)?;
                let word = weights.row(self.words, *piece, width)?;
                states.column_mut(start + place).assign(&(word + position + &self.segment));
            }
        }
        if spans.is_empty() {
            return Ok(Vec::new());
        }
        let states = self.layers.iter().try_fold(self.norm.apply(states), |states, layer| {
            let attended = self.attend(layer, &states, &spans)?;
            let states = layer.mixed_norm.apply(layer.mixed.apply(weights, &attended)? + states);
            let mut widened = layer.widened.apply(weights, &states)?;
            Gelu {}.map_mut(widened.as_slice_mut().unwrap_or_default());
            Ok::<_, String>(layer.norm.apply(layer.narrowed.apply(weights, &widened)? + states))
        })?;
        Ok(spans.into_iter().map(|span| states.slice(s![.., span]).sum_axis(Axis(1)).to_vec()).collect())
    }

    fn attend(&self, layer: &Layer, states: &Array2<f32>, spans: &[Range<usize>]) -> Result<Array2<f32>, String> {
        let project = |linear: &Linear| linear.apply(&self.weights, states);
        let (queries, keys, values) = (project(&layer.query)?, project(&layer.key)?, project(&layer.value)?);
        let (mut attended, heads) = (Array2::zeros(states.raw_dim()), self.shape.num_attention_heads);
        let width = states.nrows() / heads;
        for (span, head) in spans.iter().flat_map(|span| (0..heads).map(move |head| (span, head))) {
            let part = s![head * width..(head + 1) * width, span.clone()];
            let mut shares = queries.slice(part).t().dot(&keys.slice(part)) / (width as f32).sqrt();
            if let Some(distances) = &self.distances {
                for ((asking, asked), score) in shares.indexed_iter_mut() {
                    *score += distances.get((distance_bucket(asking, asked), head)).unwrap_or(&0.0);
                }
            }
            for mut row in shares.rows_mut() {
                let max = row.fold(f32::MIN, |max, score| max.max(*score));
                row.mapv_inplace(|score| (score - max).exp());
                row /= row.sum();
            }
            attended.slice_mut(part).assign(&values.slice(part).dot(&shares.t()));
        }
        Ok(attended)
    }
}

/// Half are for pieces that come later. Of each half, eight are exact, and the rest share a doubling between two.
fn distance_bucket(asking: usize, asked: usize) -> usize {
    let (distance, half) = (asking.abs_diff(asked), DISTANCE_BUCKETS / 2);
    let bucket = if distance < 8 { distance } else { distance.pow(2).ilog2() as usize + 2 };
    bucket.min(half - 1) + if asked > asking { half } else { 0 }
}

impl Norm {
    fn apply(&self, mut states: Array2<f32>) -> Array2<f32> {
        let width = states.nrows() as f32;
        states -= &(states.sum_axis(Axis(0)) / width);
        states /= &(states.pow2().sum_axis(Axis(0)) / width + self.2).sqrt();
        states * self.0.view().insert_axis(Axis(1)) + self.1.view().insert_axis(Axis(1))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn near_distances_have_a_bucket_each_and_far_ones_share() {
        let behind = [0, 7, 8, 11, 12, 16, 64, 91, 255].map(|distance| super::distance_bucket(distance, 0));
        assert_eq!((behind, super::distance_bucket(0, 1)), ([0, 7, 8, 8, 9, 10, 14, 15, 15], 17));
    }
}
