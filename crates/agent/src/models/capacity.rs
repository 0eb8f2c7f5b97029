//! How much a model's context holds: what its card or its provider says, corrected by how it has answered.

use aforge_core::ModelCard;

use super::endpoint::Endpoint;

/// No text has more than this many tokens for each that is estimated.
const MAX_DENSITY: f64 = 3.0;

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Capacity {
    /// The estimate of the smallest request that was refused as too long.
    refused: Option<u64>,
    /// The tokens that the provider last counted, for each that was estimated.
    density: f64,
}

impl Capacity {
    pub(super) fn note_overflow(&mut self, estimate: u64) {
        self.refused = Some(self.refused.map_or(estimate, |refused| refused.min(estimate)));
    }

    pub(super) fn note_count(&mut self, estimate: u64, counted: u64) {
        self.density = counted as f64 / estimate.max(1) as f64;
    }

    /// Returns the largest estimate of a request that leaves room for the reply.
    pub(super) fn for_input(&self, card: &ModelCard, endpoint: &Endpoint) -> u64 {
        let context = u64::from(endpoint.context_tokens);
        let for_reply = card.output_tokens.map_or(context / 8, |output| u64::from(output.get()).min(context / 3));
        let stated = ((context - for_reply) as f64 / self.density.clamp(1.0, MAX_DENSITY)) as u64;
        self.refused.map_or(stated, |refused| stated.min(refused / 4 * 3))
    }
}
