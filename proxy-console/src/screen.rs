//! The live view: what it shows, and what each key does.

use std::collections::BTreeMap;

use ratatui::Frame;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Row, Table, TableState};

use crate::options::Order;
use crate::sample::{self, Sample, Service, Traffic};
use crate::table::{BACKEND_HEADINGS, SERVICE_HEADINGS, backend_cells, service_cells};

#[derive(Default)]
pub struct Screen {
    /// Each node's latest.
    samples: BTreeMap<Option<String>, Sample>,
    rows: Vec<Service>,
    order: Order,
    /// The name and protocol of the row under the cursor, which follows it as the order changes.
    chosen: Option<(String, String)>,
    /// The cursor among the chosen port's backends, while those are shown.
    backends: Option<TableState>,
    problem: Option<String>,
}

impl Screen {
    pub fn new(order: Order) -> Self {
        Self {
            order,
            ..Self::default()
        }
    }

    pub fn take(&mut self, sample: Sample) {
        // The node has a name only while its agent answers.
        self.samples
            .retain(|node, _| node.is_some() && sample.node.is_some());
        self.samples.insert(sample.node.clone(), sample);
    }

    pub fn lose(&mut self, node: Option<String>, problem: String) {
        self.samples.remove(&node);
        self.problem = Some(problem);
    }

    pub fn press(&mut self, key: KeyCode) {
        let step = match key {
            KeyCode::Up | KeyCode::Char('k') => -1,
            KeyCode::Down | KeyCode::Char('j') => 1,
            KeyCode::PageUp => -20,
            KeyCode::PageDown => 20,
            KeyCode::Enter | KeyCode::Right => {
                self.backends = Some(TableState::new().with_selected(0));
                0
            }
            KeyCode::Esc | KeyCode::Left => return self.backends = None,
            KeyCode::Char('r') => return self.order = Order::Rate,
            KeyCode::Char('f') => return self.order = Order::Failures,
            KeyCode::Char('h') => return self.order = Order::Handshake,
            _ => return,
        };
        if let Some(cursor) = self.backends.as_mut().filter(|_| step != 0) {
            return cursor.select(cursor.selected().map(|at| at.saturating_add_signed(step)));
        }
        let row = self.rows.get(self.cursor().saturating_add_signed(step));
        self.chosen =
            (row.or(self.rows.last())).map(|row| (row.service.clone(), row.protocol.clone()));
    }

    fn cursor(&self) -> usize {
        let is_chosen = |row: &Service| {
            (self.chosen.as_ref())
                .is_some_and(|(name, protocol)| (name, protocol) == (&row.service, &row.protocol))
        };
        self.rows.iter().position(is_chosen).unwrap_or(0)
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        let rows = self.samples.values().flat_map(|sample| &sample.services);
        self.rows = sample::merge(rows, self.order);
        let (line, rest) = (Constraint::Length(1), Constraint::Fill(1));
        let [top, middle, bottom] = Layout::vertical([line, rest, line]).areas(frame.area());
        let mut title = match Vec::from_iter(self.samples.keys())[..] {
            [] => "Waiting for the first sample".into(),
            [node] => format!("Services on {}", node.as_deref().unwrap_or("this node")),
            ref nodes => format!("Services on {} nodes", nodes.len()),
        };
        let cursor = self.cursor();
        if let (Some(state), Some(port)) = (&mut self.backends, self.rows.get(cursor)) {
            title += &format!(" > {}", port.service);
            let rows =
                (port.backends.iter()).map(|backend| (backend_cells(backend), backend.traffic));
            frame.render_stateful_widget(table(BACKEND_HEADINGS, rows), middle, state);
        } else {
            let rows = (self.rows.iter()).map(|port| (service_cells(port), port.traffic));
            let state = &mut TableState::new().with_selected(cursor);
            frame.render_stateful_widget(table(SERVICE_HEADINGS, rows), middle, state);
        }
        let problem = self.problem.as_deref().unwrap_or_default();
        frame.render_widget(
            Line::from_iter([title.bold(), "  ".into(), problem.red()]),
            top,
        );
        let keys =
            "Enter: backends  Esc: back  Sort by r: rate, f: failures, h: handshake  q: quit";
        frame.render_widget(keys.dim(), bottom);
    }
}

fn table(headings: [&str; 9], rows: impl Iterator<Item = ([String; 9], Traffic)>) -> Table<'_> {
    let mut widths = headings.map(str::len);
    let rows = Vec::from_iter(rows.map(|(cells, traffic)| {
        for (width, cell) in widths.iter_mut().zip(&cells) {
            *width = cell.chars().count().max(*width);
        }
        if traffic.failures() > 0.0 {
            Row::new(cells).red()
        } else {
            Row::new(cells)
        }
    }));
    Table::new(rows, widths.map(|width| Constraint::Max(width as u16)))
        .header(Row::new(headings).bold())
        .column_spacing(2)
        .row_highlight_style(Style::new().reversed())
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;
    use crate::sample::tests::row;

    fn shown(screen: &mut Screen, (width, height): (u16, u16)) -> String {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| screen.draw(frame)).unwrap();
        terminal.backend().to_string()
    }

    #[test]
    fn the_cursor_stays_on_its_service_and_opens_its_backends() {
        let mut screen = Screen::default();
        // Keys are harmless before the first sample.
        for key in [KeyCode::Enter, KeyCode::Down, KeyCode::Esc] {
            screen.press(key);
        }
        screen.take(Sample {
            services: vec![
                row("busy", 90.0, 0.0, 1.0),
                row("sick\u{1b}[2J", 1.0, 2.0, 1.0),
            ],
            ..Sample::default()
        });
        let text = shown(&mut screen, (100, 9));
        assert!(
            text.find("busy") < text.find("sick") && !text.contains('\u{1b}'),
            "{text}"
        );
        screen.press(KeyCode::Down);
        screen.press(KeyCode::Char('f'));
        let text = shown(&mut screen, (100, 9));
        assert!(text.find("busy") > text.find("sick"), "{text}");
        screen.press(KeyCode::Enter);
        let text = shown(&mut screen, (100, 9));
        assert!(
            text.contains("pod-of-sick") && text.contains("ejected"),
            "{text}"
        );
        assert_eq!(shown(&mut screen, (1, 1)).lines().count(), 1);
    }
}
