//! A table as an SVG bar chart.

use crate::table::{Row, Table, figure};

const WIDTH: usize = 860;
const LABEL_WIDTH: usize = 380;
const LONGEST_BAR: f64 = 340.0;
const ROW_HEIGHT: usize = 26;
const TITLE_HEIGHT: usize = 44;

/// The bars show medians, on a linear scale from zero.
pub fn bars(table: &Table) -> String {
    let largest = (table.rows.iter()).fold(f64::MIN_POSITIVE, |most, row| most.max(row.median));
    let bar = |(index, row): (usize, &Row)| {
        let top = TITLE_HEIGHT + index * ROW_HEIGHT;
        let length = (row.median / largest * LONGEST_BAR).max(1.0);
        let ratio = row.ratio.map(|ratio| format!(" ({}×)", figure(ratio)));
        format!(
            r#"<g transform="translate({LABEL_WIDTH} {top})"><text x="-8" y="14" text-anchor="end">{}</text><rect width="{length:.1}" height="18" fill="{}"/><text x="{:.1}" y="14">{}{}</text></g>
"#,
            escape(&row.label),
            colour(&row.label),
            length + 6.0,
            figure(row.median),
            ratio.unwrap_or_default(),
        )
    };
    let bars: String = table.rows.iter().enumerate().map(bar).collect();
    let height = TITLE_HEIGHT + table.rows.len() * ROW_HEIGHT + 8;
    let title = escape(&format!("{} ({})", table.title, table.unit));
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13" fill="#222">
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="24" font-size="15" font-weight="bold">{title}</text>
{bars}</svg>
"##
    )
}

fn colour(label: &str) -> &'static str {
    if label.starts_with("kube-proxy") {
        "#e69f00"
    } else if label.starts_with("ebpf-proxy") || label.starts_with("proxy_") {
        "#0072b2"
    } else {
        "#999"
    }
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}
