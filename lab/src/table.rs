//! Tables that read well in a terminal, and are Markdown too.

/// Lays out `rows` under `heading`, with each column as wide as its widest field.
pub fn markdown(heading: &[&str], rows: &[Vec<String>]) -> String {
    let width_of = |column: usize| {
        let fields = rows.iter().map(|row| row[column].chars().count());
        fields.fold(heading[column].chars().count().max(1), usize::max)
    };
    let widths: Vec<_> = (0..heading.len()).map(width_of).collect();
    let line = |fields: &[String]| {
        let padded: Vec<_> = (fields.iter().zip(&widths))
            .map(|(field, width)| format!("{field:width$}"))
            .collect();
        format!("| {} |\n", padded.join(" | "))
    };
    let heading: Vec<_> = heading.iter().map(ToString::to_string).collect();
    let rule: Vec<_> = widths.iter().map(|width| "-".repeat(*width)).collect();
    [&heading, &rule]
        .into_iter()
        .chain(rows)
        .map(|row| line(row))
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn columns_line_up_by_characters() {
        let table = super::markdown(&["", "µs"], &[vec!["a".into(), "1.0".into()]]);
        assert_eq!(table, "|   | µs  |\n| - | --- |\n| a | 1.0 |\n");
    }
}
