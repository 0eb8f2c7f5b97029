//! The third layer: the judge's signed grant, which is good for one action, once.

use aforge_core::{Claims, Finding, Grant, GrantError, Layer, LayerStatus, RuleId, Tier, Verdict};
use aforge_vault::{OrderError, VaultError, Writer};
use jiff::Timestamp;

use super::{LayerResults, LedgerGate, LedgerGateRequest};

/// A grant that has passed the third layer, with its verified claims.
pub(super) struct VerifiedGrant<'a> {
    pub grant: &'a Grant,
    pub claims: &'a Claims,
}

impl LedgerGate<'_> {
    /// Checks the grant and adds the result to `layers`. Returns `None` if the layer fails.
    pub(super) fn grant_layer<'p>(
        &self,
        writer: &Writer<'_>,
        request: &'p LedgerGateRequest<'_>,
        now: Timestamp,
        layers: &mut LayerResults,
    ) -> Result<Option<VerifiedGrant<'p>>, VaultError> {
        let proposal = &*request.proposal;
        let digest = proposal.action.digest()?;
        let mut fail = |rule, reason: &str| {
            layers.fail(Layer::Grant, Finding::new(Verdict::Void, rule, reason));
            Ok(None)
        };
        if let Some(ordered) = &proposal.order
            && let Some(flaw) = writer.flaw_of_order(ordered, &proposal.action, now)?
        {
            let rule = if matches!(flaw, OrderError::Taken(_)) { RuleId::GateOrderTaken } else { RuleId::GateOrder };
            return fail(rule, &flaw.to_string());
        }
        let Some(grant) = &proposal.grant else {
            return fail(RuleId::GateGrant, "the judge gave no grant");
        };
        let Some(judge) = &self.judge else {
            return fail(RuleId::GateGrant, &GrantError::Forged.to_string());
        };
        let claims = match grant.verify(judge, &digest, now) {
            Ok(claims) => claims,
            Err(error) => return fail(RuleId::GateGrant, &error.to_string()),
        };
        if claims.verdict == Verdict::Void {
            return fail(RuleId::GateGrant, "the grant carries a denial");
        }
        if writer.is_spent(&claims.nonce)? {
            return fail(RuleId::GateGrant, "the grant has already been used; propose the action again");
        }
        if claims.project != request.project {
            return fail(RuleId::GateGrant, "the grant is for another project; propose the action again");
        }
        let needs_sandbox = !claims.rights.uncontained && !proposal.action.operation.is_delegated();
        if needs_sandbox && request.tier == Tier::Uncontained {
            return fail(RuleId::GateGrant, "the grant counts on a sandbox, and there is none; run `aforge doctor`");
        }
        layers.note(Layer::Grant, LayerStatus::Pass, format!("signed {} for this action, and unspent", claims.verdict));
        Ok(Some(VerifiedGrant { grant, claims }))
    }
}
