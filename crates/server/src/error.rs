//! Why a request has no answer. A refusal by the judge is an answer.

use aforge_tools::ToolError;

/// A tool's error, or one that only a transport can have.
#[derive(Debug, Clone, thiserror::Error)]
pub enum ApiError {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Unauthorized(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Internal(String),
    #[error("the request is over the limit of 4 MiB, or did not arrive whole within 30 seconds")]
    TooLarge,
    #[error("too many requests; wait a second, or raise --rate")]
    TooFast,
}

impl ApiError {
    /// Returns the HTTP status, and the error's type.
    pub(crate) fn class(&self) -> (u16, &'static str) {
        match self {
            Self::Invalid(_) => (400, "invalid_request"),
            Self::Unauthorized(_) => (401, "unauthorized"),
            Self::Forbidden(_) => (403, "forbidden"),
            Self::NotFound(_) => (404, "not_found"),
            Self::Conflict(_) => (409, "conflict"),
            Self::TooLarge => (413, "too_large"),
            Self::TooFast => (429, "rate_limited"),
            Self::Unavailable(_) => (503, "unavailable"),
            Self::Internal(_) => (500, "internal_error"),
        }
    }

    pub(crate) fn missing(argument: &str) -> Self {
        ToolError::missing(argument).into()
    }
}

impl<E: Into<ToolError>> From<E> for ApiError {
    fn from(error: E) -> Self {
        match error.into() {
            ToolError::Invalid(why) => Self::Invalid(why),
            ToolError::Unauthorized(why) => Self::Unauthorized(why),
            ToolError::Forbidden(why) => Self::Forbidden(why),
            ToolError::NotFound(why) => Self::NotFound(why),
            ToolError::Conflict(why) => Self::Conflict(why),
            ToolError::Unavailable(why) => Self::Unavailable(why),
            ToolError::Internal(why) => Self::Internal(why),
        }
    }
}
