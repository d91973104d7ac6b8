//! Reading the fields of API objects, which are left out when they are empty.

use serde_json::Value;

pub fn text(field: &Value) -> &str {
    field.as_str().unwrap_or_default()
}

pub fn list(field: &Value) -> &[Value] {
    field.as_array().map_or(&[], Vec::as_slice)
}
