use dsh_storage::StoreError;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

/// Why a call failed. Programs act on the code; the message is for people.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    pub code: ErrorCode,
    pub message: String,
    /// With `import-failed`, the value that the import would have given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Value, required = false)]
    pub details: Option<Box<Value>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ErrorCode {
    BadRequest,
    Unauthorized,
    Forbidden,
    NotFound,
    MethodNotFound,
    SessionNotFound,
    SessionExists,
    SessionNeedsFork,
    CallNotWaiting,
    PromptNotWaiting,
    Conflict,
    TooLarge,
    ImportFailed,
    LimitReached,
    SessionDamaged,
    Internal,
    ModelFailed,
    StorageUnavailable,
    ShuttingDown,
}

impl ErrorCode {
    pub fn because(self, message: impl ToString) -> ApiError {
        ApiError { code: self, message: message.to_string(), details: None }
    }

    pub fn http_status(self) -> u16 {
        match self {
            Self::BadRequest => 400,
            Self::Unauthorized => 401,
            Self::Forbidden => 403,
            Self::NotFound | Self::MethodNotFound | Self::SessionNotFound => 404,
            Self::SessionExists
            | Self::SessionNeedsFork
            | Self::CallNotWaiting
            | Self::PromptNotWaiting
            | Self::Conflict => 409,
            Self::TooLarge => 413,
            Self::ImportFailed => 422,
            Self::LimitReached => 429,
            Self::SessionDamaged | Self::Internal => 500,
            Self::ModelFailed => 502,
            Self::StorageUnavailable | Self::ShuttingDown => 503,
        }
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        let code = match error {
            StoreError::NotFound(_) => ErrorCode::SessionNotFound,
            StoreError::Exists(_) => ErrorCode::SessionExists,
            StoreError::Conflict(_) => ErrorCode::Conflict,
            StoreError::Invalid(_) => ErrorCode::BadRequest,
            StoreError::Damaged { .. } => ErrorCode::SessionDamaged,
            StoreError::FileDamaged(_)
            | StoreError::NewerFormat(_)
            | StoreError::CannotMigrate(_)
            | StoreError::Locked(_)
            | StoreError::Unavailable(_) => ErrorCode::StorageUnavailable,
            StoreError::Internal(_) => ErrorCode::Internal,
        };
        code.because(error)
    }
}

impl From<tokio::task::JoinError> for ApiError {
    fn from(error: tokio::task::JoinError) -> Self {
        ErrorCode::Internal.because(error)
    }
}
