//! What a stream's raw frames say that the client library does not keep.

use serde_json::Value;

use crate::message::Thought;

#[derive(Default)]
pub(super) struct Frames {
    /// The name that the server gives its model.
    pub model: Option<String>,
    /// Gemini's signatures and OpenRouter's `reasoning_details`, as OpenAI's protocol carries them.
    pub thoughts: Vec<Thought>,
    /// Why Gemini would not read the request, if it would not.
    pub block_reason: Option<String>,
    last_call: String,
}

impl Frames {
    pub(super) fn read(&mut self, frame: &Value) {
        if self.model.is_none() {
            let mut names = ["/model", "/message/model", "/modelVersion"].iter().filter_map(|at| frame.pointer(at));
            self.model = names.find_map(Value::as_str).filter(|name| !name.is_empty()).map(str::to_owned);
        }
        if let Some(reason) = frame.pointer("/promptFeedback/blockReason").and_then(Value::as_str) {
            self.block_reason = Some(reason.to_owned());
        }
        let listed = |name: &str| frame.pointer(&format!("/choices/0/delta/{name}")).and_then(Value::as_array);
        for detail in listed("reasoning_details").into_iter().flatten() {
            self.add_detail(detail);
        }
        for call in listed("tool_calls").into_iter().flatten() {
            if let Some(id) = call.get("id").and_then(Value::as_str).filter(|id| !id.is_empty()) {
                id.clone_into(&mut self.last_call);
            }
            if let Some(signature) = call.pointer("/extra_content/google/thought_signature").and_then(Value::as_str) {
                self.thoughts.push(Thought::OfCall { call: self.last_call.clone(), signature: signature.to_owned() });
            }
        }
    }

    /// A block of text comes in pieces, and its signature is valid only for the whole.
    fn add_detail(&mut self, piece: &Value) {
        let is_text = matches!(piece.get("type").and_then(Value::as_str), Some("reasoning.text" | "reasoning.summary"));
        let (Some(Thought::Block(Value::Object(block))), Value::Object(fields), true) =
            (self.thoughts.last_mut(), piece, is_text)
        else {
            return self.thoughts.push(Thought::Block(piece.clone()));
        };
        let is_signed = block.get("signature").and_then(Value::as_str).is_some_and(|signature| !signature.is_empty());
        if is_signed || ["type", "index"].iter().any(|name| block.get(*name) != fields.get(*name)) {
            return self.thoughts.push(Thought::Block(piece.clone()));
        }
        for (name, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            match (name.as_str(), block.get_mut(name), value) {
                ("text" | "summary", Some(Value::String(text)), Value::String(more)) => text.push_str(more),
                _ => _ = block.insert(name.clone(), value.clone()),
            }
        }
    }
}
