//! Reading the usage ledger.

use std::collections::BTreeMap;

use dsh_storage::view::{Charge, LedgerRow, Used};
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::users::check_user;
use super::{Context, Method, Scope};
use crate::{ApiError, ErrorCode};

const DAY_MS: i64 = 86_400_000;

/// Sums what has been used, also by sessions that have since been deleted.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ListUsage {
    pub user: Option<String>,
    /// The first day, in UTC.
    pub from: Option<Day>,
    /// The last day, which is included.
    pub to: Option<Day>,
    /// There is an item for each combination of these. With none, there is one for the total.
    pub by: Option<Vec<UsageKey>>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "a day is a date such as 2027-01-31, or a time in Unix milliseconds")]
pub enum Day {
    /// Such as `2027-01-31`.
    Date(String),
    /// Any time of the day, in Unix milliseconds.
    Time(i64),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum UsageKey {
    User,
    Day,
    Provider,
    Model,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct UsageListing {
    pub items: Vec<UsageItem>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct UsageItem {
    #[serde(flatten)]
    pub group: UsageGroup,
    #[serde(flatten)]
    pub used: Used,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub struct UsageGroup {
    /// Absent for sessions with no user, and for users who have been erased.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub day: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub provider: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub model: Option<String>,
}

impl Day {
    /// As the ledger counts days.
    fn number(self) -> Result<u64, ApiError> {
        let time = match self {
            Self::Time(time) => time,
            Self::Date(text) => {
                let midnight =
                    || Ok(text.parse::<Date>()?.to_zoned_datetime(TimeZone::UTC)?.timestamp());
                let time = text.parse().or_else(|_| midnight()).map(Timestamp::as_millisecond);
                time.map_err(|_: jiff::Error| {
                    ErrorCode::BadRequest
                        .because(format!("{text:.40} is not a date such as 2027-01-31"))
                })?
            }
        };
        Ok((time.max(0) / DAY_MS).cast_unsigned())
    }
}

pub(super) fn date_of(day: u64) -> String {
    let time = Timestamp::from_millisecond(day.cast_signed().saturating_mul(DAY_MS));
    time.unwrap_or_default().to_zoned_datetime(TimeZone::UTC).date().to_string()
}

fn grouped(rows: Vec<LedgerRow>, by: &[UsageKey]) -> Vec<UsageItem> {
    let mut sums = BTreeMap::<_, Used>::new();
    for LedgerRow { user, charge: Charge { day, provider, model, used }, .. } in rows {
        let group = UsageGroup {
            user: user.filter(|_| by.contains(&UsageKey::User)),
            day: by.contains(&UsageKey::Day).then(|| date_of(day)),
            provider: by.contains(&UsageKey::Provider).then_some(provider),
            model: by.contains(&UsageKey::Model).then_some(model),
        };
        *sums.entry(group).or_default() += used;
    }
    sums.into_iter().map(|(group, used)| UsageItem { group, used }).collect()
}

impl Method for ListUsage {
    const NAME: &str = "usage.list";
    const SCOPE: Scope = Scope::Operator;
    const NEEDS_CALLER: bool = true;
    type Value = UsageListing;

    async fn run(self, Context { ops, .. }: Context) -> Result<UsageListing, ApiError> {
        self.user.as_deref().map_or(Ok(()), check_user)?;
        let days =
            self.from.map_or(Ok(0), Day::number)?..=self.to.map_or(Ok(u64::MAX), Day::number)?;
        if days.is_empty() {
            return Ok(UsageListing { items: Vec::new() });
        }
        let (user, by) = (self.user, self.by.unwrap_or_default());
        let items =
            ops.store.read(move |store| Ok(grouped(store.ledger(user.as_deref(), days)?, &by)));
        Ok(UsageListing { items: items.await? })
    }
}
