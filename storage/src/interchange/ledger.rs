//! The usage ledger in the export of a whole store. Its lines belong to no session.

use serde::{Deserialize, Serialize};

use crate::json;
use crate::log::LineError;
use crate::view::{Charge, Labels, LedgerRow, Used};

pub(super) const LINE_TYPE: &str = "usage";
/// The file that holds those lines, at the top of a home or of a ZIP archive.
pub(super) const FILE_NAME: &str = "dsh-usage.ndjson";

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename = "usage")]
struct Line {
    /// In hexadecimal, since many readers round so large a number.
    id: String,
    day: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<String>,
    provider: String,
    model: String,
    #[serde(flatten)]
    used: Used,
}

pub(super) fn to_lines(rows: Vec<LedgerRow>) -> String {
    let line = |LedgerRow { id, user, charge, .. }| {
        let Charge { day, provider, model, used } = charge;
        let (id, day) = (format!("{id:016x}"), day.try_into().unwrap_or(u16::MAX));
        json::to_string(&Line { id, day, user, provider, model, used }) + "\n"
    };
    rows.into_iter().map(line).collect()
}

pub(super) fn from_line(line: &str) -> Result<LedgerRow, LineError> {
    const MOST_BYTES: usize = 16 << 10;
    if line.len() > MOST_BYTES {
        return Err("a line of usage is too long".into());
    }
    let Line { id, day, user, provider, model, used } = json::parse(line)?;
    let id = u64::from_str_radix(&id, 16).map_err(|_| "its id is not hexadecimal")?;
    Labels { user: user.clone(), ..Labels::default() }.check().map_err(LineError)?;
    let charge = Charge { day: day.into(), provider, model, used };
    Ok(LedgerRow { id, user, charge, is_open: false })
}
