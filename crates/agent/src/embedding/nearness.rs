//! How near vectors are to a query, and to each other.

use ndarray::Array2;

use super::Vector;

const NEIGHBOURS: usize = 3;

pub(crate) fn cosine(one: &[i8], other: &[i8]) -> f32 {
    let dot = |a: &[i8], b: &[i8]| a.iter().zip(b).map(|(a, b)| i32::from(*a) * i32::from(*b)).sum::<i32>() as f32;
    dot(one, other) / (dot(one, one) * dot(other, other)).sqrt().max(1.0)
}

pub(crate) fn nearest(all: &[(i64, Vector)], wanted: &Vector, max: usize) -> Vec<i64> {
    let mut all: Vec<(i64, f32)> = all.iter().map(|(seq, vector)| (*seq, cosine(wanted, vector))).collect();
    all.sort_unstable_by(|one, other| other.1.total_cmp(&one.1));
    all.into_iter().take(max).map(|(seq, _)| seq).collect()
}

/// Each one's mean cosine with its nearest few among the others.
pub(crate) fn crowding(all: &[(i64, Vector)]) -> Vec<f32> {
    let mut units = Array2::<f32>::zeros((all.len(), all.first().map_or(0, |(_, vector)| vector.len())));
    for (mut row, (_, vector)) in units.rows_mut().into_iter().zip(all) {
        row.iter_mut().zip(vector).for_each(|(cell, value)| *cell = f32::from(*value));
        row /= row.dot(&row).sqrt().max(1.0);
    }
    let mean_of_nearest = |mut cosines: Vec<f32>| {
        // The nearest of all is the vector itself.
        if cosines.len() > NEIGHBOURS + 1 {
            cosines.select_nth_unstable_by(NEIGHBOURS, |one, other| other.total_cmp(one));
            cosines.truncate(NEIGHBOURS + 1);
        }
        let itself = cosines.iter().copied().fold(0.0, f32::max);
        (cosines.iter().sum::<f32>() - itself) / NEIGHBOURS as f32
    };
    units.dot(&units.t()).rows().into_iter().map(|row| mean_of_nearest(row.to_vec())).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_vector_among_its_like_is_crowded_and_one_apart_is_not() {
        let all: Vec<_> = (0..).zip([[9, 0], [9, 0], [9, 0], [9, 0], [0, 9]].map(Vec::from)).collect();
        assert_eq!(super::crowding(&all), [1.0, 1.0, 1.0, 1.0, 0.0]);
        assert_eq!(super::nearest(&all, &vec![1, 5], 1), [4]);
    }
}
