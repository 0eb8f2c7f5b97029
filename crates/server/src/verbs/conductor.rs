//! The conductor: one call routes a goal, plans with the federated tools, and has the plan judged. It runs nothing.

use aforge_core::{Decision, Operation};
use aforge_tools::Call;
use serde_json::{Value, json};

use super::mind::Mind;
use super::{planner, plans};
use crate::ApiError;
use crate::reply::{self, merged};

/// `routed` is the answer of the router, whose `result` is kept beside the plan's.
pub(super) fn conduct(call: &Call, goal: &str, routed: &Value) -> Result<Value, ApiError> {
    let request = call.request(Operation::Words { text: goal.to_owned() });
    let of_goal = call.tools.engine.evaluate(&call.context, request)?;
    let has_model = call.caller.identity.is_some() && call.tools.models().lineup(&call.context).is_ok();
    let answer = if of_goal.ruling().decision == Decision::Deny || !has_model {
        let notice = (!has_model).then_some("a plan takes a key and a model, so only the goal was judged");
        merged(
            reply::ruled(of_goal.ruling(), None, false),
            json!({"simulated": true, "judge_state_hash": null, "notice": notice}),
        )
    } else {
        let mind = Mind::new(call, None);
        let judged = planner::draw_up(&mind, goal).and_then(|drawn| {
            let (id, draft) = match drawn {
                Ok(drawn) => drawn,
                Err(withheld) => return Ok(withheld),
            };
            let ruling = plans::judge(call, draft.runnable().map_err(ApiError::Invalid)?, |_| Ok(()))?;
            Ok(merged(ruling, json!({"plan_id": id, "manifest": draft})))
        });
        mind.answer(judged)?
    };
    let result_of = |answer: &Value| answer.get("result").cloned().unwrap_or(json!({}));
    let result = merged(result_of(routed), result_of(&answer));
    Ok(merged(answer, json!({"result": result})))
}
