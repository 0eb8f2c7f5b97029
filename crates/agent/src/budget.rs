//! The tokens and money that one run may spend, with all its workers.

use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

/// From this share of a budget the cheapest model comes first, and from the next no call starts.
const THRIFTY_FROM: f64 = 0.80;
const REFUSING_FROM: f64 = 0.95;

/// In dollars for one token of input, and one of output.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Price(pub f64, pub f64);

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Spent {
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// In dollars, for the models whose price is known.
    pub cost: f64,
    pub has_unpriced: bool,
}

pub struct Budget {
    max_tokens: u64,
    max_cost: Option<f64>,
    spent: Mutex<Spent>,
}

/// One call's share of what has been spent.
pub(crate) struct BudgetReservation<'a> {
    budget: &'a Budget,
    price: Option<Price>,
    counted: (u64, u64),
    /// The most tokens that the reply can have.
    pub allowance: u64,
}

impl Spent {
    pub fn tokens(&self) -> u64 {
        self.input_tokens + self.output_tokens
    }

    pub fn add(&mut self, more: Self) {
        (self.input_tokens, self.output_tokens) =
            (self.input_tokens + more.input_tokens, self.output_tokens + more.output_tokens);
        (self.cost, self.has_unpriced) = (self.cost + more.cost, self.has_unpriced || more.has_unpriced);
    }
}

impl Budget {
    pub fn new(max_tokens: u64, max_cost: Option<f64>) -> Self {
        Self { max_tokens, max_cost, spent: Mutex::default() }
    }

    pub fn spent(&self) -> Spent {
        *self.lock()
    }

    fn lock(&self) -> MutexGuard<'_, Spent> {
        self.spent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is_low(&self) -> bool {
        self.exceeded(&self.spent(), THRIFTY_FROM).is_some()
    }

    fn exceeded(&self, spent: &Spent, share: f64) -> Option<String> {
        if spent.tokens() as f64 > self.max_tokens as f64 * share {
            return Some(format!("the budget of {} tokens has no room for more; raise --max-tokens", self.max_tokens));
        }
        let max = self.max_cost.filter(|max| spent.cost > max * share)?;
        Some(format!("the ${max:.4} left of the money budget has no room for more; raise --max-cost"))
    }

    /// Counts the input at once, so that workers cannot each spend the same tokens.
    pub(crate) fn open(&self, price: Option<Price>, input: u64) -> Result<BudgetReservation<'_>, String> {
        if price.is_none() && self.max_cost.is_some() {
            return Err(
                "it has no price, so no money budget can hold; give its card input_price and output_price".into()
            );
        }
        let (mut spent, Price(for_input, for_output)) = (self.lock(), price.unwrap_or_default());
        let after =
            Spent { input_tokens: spent.input_tokens + input, cost: spent.cost + input as f64 * for_input, ..*spent };
        if let Some(why) = self.exceeded(&after, REFUSING_FROM) {
            return Err(why);
        }
        *spent = after;
        let affordable = self.max_cost.filter(|_| for_output > 0.0).map(|max| ((max - after.cost) / for_output) as u64);
        let allowance = self.max_tokens.saturating_sub(after.tokens()).min(affordable.unwrap_or(u64::MAX)).max(1);
        Ok(BudgetReservation { budget: self, price, counted: (input, 0), allowance })
    }
}

impl BudgetReservation<'_> {
    pub(crate) fn tokens(&self) -> aforge_core::Tokens {
        aforge_core::Tokens { input: self.counted.0, output: self.counted.1 }
    }

    /// An error says that the budget is now spent.
    pub(crate) fn add_output(&mut self, tokens: u64) -> Result<(), String> {
        self.correct(None, Some(self.counted.1 + tokens));
        self.budget.exceeded(&self.budget.spent(), 1.0).map_or(Ok(()), Err)
    }

    /// Charges for so many more tokens of input, or fewer, since a cache has prices of its own.
    pub(crate) fn adjust_cost(&mut self, input_tokens: f64) {
        let mut spent = self.budget.lock();
        spent.cost = (spent.cost + input_tokens * self.price.unwrap_or_default().0).max(0.0);
    }

    /// Puts the provider's own counts in place of the estimates.
    pub(crate) fn correct(&mut self, input: Option<u64>, output: Option<u64>) {
        let (before, mut spent) = (self.counted, self.budget.lock());
        self.counted = (input.unwrap_or(before.0), output.unwrap_or(before.1));
        let Price(for_input, for_output) = self.price.unwrap_or_default();
        let cost = |(input, output): (u64, u64)| input as f64 * for_input + output as f64 * for_output;
        spent.input_tokens = spent.input_tokens + self.counted.0 - before.0;
        spent.output_tokens = spent.output_tokens + self.counted.1 - before.1;
        spent.cost = (spent.cost + (cost(self.counted) - cost(before))).max(0.0);
        spent.has_unpriced |= self.price.is_none() && self.counted != (0, 0);
    }
}
