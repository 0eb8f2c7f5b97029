//! The ceilings on money: one for each currency, and a running total over a day.

use std::collections::BTreeMap;

use aforge_core::{Effect, EffectKind, Finding, RuleId, Verdict};
use serde::Serialize;
use toml::Spanned;

use crate::PolicyError;
use crate::settings::Layer;

const LOWEST_DEFAULT: f64 = 100.0;
/// The largest refund that is sealed, in the currencies that are known. Each was chosen to be worth under 150 US dollars.
const DEFAULT_CEILINGS: [(f64, &str); 5] = [
    (LOWEST_DEFAULT, "USD EUR GBP CHF CAD AUD NZD SGD MYR AED SAR QAR PLN BRL ILS RON BGN"),
    (500.0, "HKD CNY SEK NOK DKK ZAR MXN CZK TRY TWD THB EGP"),
    (5_000.0, "INR PHP JPY PKR BDT KES HUF LKR ISK"),
    (50_000.0, "KRW CLP COP NGN"),
    (1_000_000.0, "IDR VND"),
];

/// What the settings say of money.
#[derive(Debug, Clone, Serialize)]
pub struct MoneyCeilings {
    /// This is the ceiling on any amount that an action names, unless its currency has one of its own.
    amount: Option<u32>,
    #[serde(skip)]
    may_exceed_defaults: bool,
    currencies: BTreeMap<String, f64>,
    /// In a day, refunds to one customer may add up to this many ceilings, and those by one actor to the next.
    pub daily_per_customer: u32,
    pub daily_per_actor: u32,
}

impl Default for MoneyCeilings {
    fn default() -> Self {
        Self {
            amount: None,
            may_exceed_defaults: false,
            currencies: BTreeMap::new(),
            daily_per_customer: 3,
            daily_per_actor: 20,
        }
    }
}

impl MoneyCeilings {
    pub(crate) fn apply(
        &mut self,
        layer: &mut Layer<'_>,
        amount: Option<u32>,
        currencies: BTreeMap<String, Spanned<f64>>,
    ) -> Result<(), PolicyError> {
        // For refunds it takes the place of the defaults, so even a first ceiling can loosen.
        self.may_exceed_defaults |=
            amount.is_some_and(|amount| f64::from(amount) > LOWEST_DEFAULT && layer.may_loosen("ceilings.amount"));
        layer.set_ceiling("ceilings.amount", &mut self.amount, amount);
        for (code, given) in currencies {
            let (code, ceiling) = (code.trim().to_uppercase(), *given.get_ref());
            if !ceiling.is_finite() || ceiling < 0.0 {
                return Err(
                    layer.error_at(&given, "a ceiling is a number that is not below zero, such as 250 or 0.001")
                );
            }
            if self.of(&code).is_some_and(|old| ceiling <= old) || layer.may_loosen("ceilings.currencies") {
                self.currencies.insert(code, ceiling);
            }
        }
        Ok(())
    }

    /// Returns the ceiling on a refund in this currency, or `None` if the currency is not known.
    fn of(&self, currency: &str) -> Option<f64> {
        let default = DEFAULT_CEILINGS.iter().find(|(_, codes)| codes.split(' ').any(|code| code == currency));
        let general = default.map(|(default, _)| match self.amount.map(f64::from) {
            Some(amount) if self.may_exceed_defaults || amount < *default => amount,
            _ => *default,
        });
        self.currencies.get(currency).copied().or(general)
    }

    /// Returns a refund's sum as a share of its currency's ceiling. Shares add up across currencies.
    pub fn share_of(&self, refund: &Effect) -> f64 {
        match (refund.millionths, self.of(&refund.currency)) {
            (Some(millionths), Some(ceiling)) if ceiling > 0.0 => millionths as f64 / 1e6 / ceiling,
            _ => 1.0,
        }
    }

    /// Holds an effect that names more than its ceiling, and a refund in a currency that has none.
    pub(crate) fn objection(&self, effect: &Effect) -> Option<Finding> {
        let amount =
            effect.millionths.map(|millionths| millionths as f64 / 1e6).or(effect.amount.map(|whole| whole as f64))?;
        let currency = &effect.currency;
        let ceiling = match effect.kind {
            EffectKind::Refund => self.of(currency),
            _ => Some(self.currencies.get(currency).copied().or(self.amount.map(f64::from))?),
        };
        let reason = match ceiling {
            Some(ceiling) if amount <= ceiling => return None,
            Some(ceiling) => format!("names an amount over the ceiling of {ceiling} {currency}").trim_end().to_owned(),
            None if currency.is_empty() => "names no currency".to_owned(),
            None => format!("is in {currency:.20}, a currency that has no ceiling under [ceilings.currencies]"),
        };
        Some(Finding::new(Verdict::Hold, RuleId::CeilingAmount, reason))
    }
}
