//! Reading the annotations that say how a Service's connections are steered.

use std::time::Duration;

use proxy_common::outlier::LONGEST_RAMP;
use proxy_common::split::BRANCHES;

use super::schema::Annotations;
use crate::config::values::{self, Parsed};
use crate::model::{BadAnnotation, Name, SplitTarget, Steering};

pub fn read(service: &Name, annotations: &Annotations) -> Option<Box<Steering>> {
    let Annotations {
        connect_retries,
        slow_start,
        split,
        forwarding,
        ..
    } = annotations;
    let mut bad = Vec::new();
    let steering = Steering {
        connect_retries: parse(
            "ebpf-proxy/connect-retries",
            connect_retries,
            values::retries,
            &mut bad,
        ),
        slow_start: parse("ebpf-proxy/slow-start", slow_start, ramp, &mut bad)
            .filter(|ramp| !ramp.is_zero()),
        split: parse(
            "ebpf-proxy/split",
            split,
            |text| targets(service, text),
            &mut bad,
        )
        .unwrap_or_default(),
        direct_return: parse("ebpf-proxy/forwarding", forwarding, is_dsr, &mut bad) == Some(true),
        bad,
    };
    (steering != Steering::default()).then(|| steering.into())
}

fn parse<T>(
    key: &'static str,
    value: &Option<Name>,
    parser: impl Fn(&str) -> Parsed<T>,
    bad: &mut Vec<BadAnnotation>,
) -> Option<T> {
    let value = value.clone()?;
    let text = Some(value.as_str().trim()).filter(|text| !text.is_empty())?;
    let parsed = parser(text);
    parsed
        .map_err(|problem| {
            bad.push(BadAnnotation {
                key,
                value,
                problem,
            })
        })
        .ok()
}

fn is_dsr(text: &str) -> Parsed<bool> {
    match &*text.to_ascii_lowercase() {
        "dsr" => Ok(true),
        "nat" => Ok(false),
        _ => Err("expected dsr or nat"),
    }
}

fn ramp(text: &str) -> Parsed<Duration> {
    let longest = Duration::from_millis(LONGEST_RAMP.into());
    (Some(values::duration(text)?).filter(|ramp| *ramp <= longest)).ok_or("the longest is 1h")
}

fn targets(own: &Name, text: &str) -> Parsed<Vec<SplitTarget>> {
    let (mut targets, mut total) = (Vec::<SplitTarget>::new(), 0);
    for item in values::items(text) {
        let (name, percent) = item
            .split_once('=')
            .ok_or("expected SERVICE=PERCENT, such as web-canary=20")?;
        let name = name.trim();
        let is_label = name
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        if name.is_empty() || !is_label {
            return Err("expected the name of a Service in the same namespace");
        }
        let percent = percent
            .trim()
            .parse()
            .ok()
            .filter(|percent| *percent <= 100);
        let target = SplitTarget {
            service: Name::new(name),
            percent: percent.ok_or("expected a whole percentage from 0 to 100, with no % sign")?,
        };
        total += target.percent;
        if target.service == *own {
            return Err("it names the Service itself, which gets whatever is left");
        } else if targets.iter().any(|other| other.service == target.service) {
            return Err("it names a Service twice");
        } else if total > 100 {
            return Err("the percentages add up to more than 100");
        } else if targets.len() == BRANCHES - 1 {
            return Err("it names more than 7 Services");
        }
        targets.push(target);
    }
    Ok(targets)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steering(retries: &str, slow_start: &str, split: &str) -> Steering {
        let annotations = Annotations {
            connect_retries: Some(retries.into()),
            slow_start: Some(slow_start.into()),
            split: Some(split.into()),
            ..Annotations::default()
        };
        *read(&"web".into(), &annotations).unwrap_or_default()
    }

    #[test]
    fn values_are_read_as_people_type_them() {
        let read = steering(" 0\n", "1m30s", "a=20, b = 80,\n");
        let split = Vec::from_iter(
            read.split
                .iter()
                .map(|to| (to.service.as_str(), to.percent)),
        );
        assert_eq!(split, [("a", 20), ("b", 80)]);
        assert_eq!(
            (read.connect_retries, read.slow_start),
            (Some(0), Some(Duration::from_secs(90)))
        );
        assert_eq!(read.bad, []);
        assert_eq!(steering("", "0", " "), Steering::default());
    }

    #[test]
    fn a_bad_value_counts_as_absent_and_its_cause_is_named() {
        let eight = "a=1,b=1,c=1,d=1,e=1,f=1,g=1,h=1";
        for (retries, slow_start, split, cause) in [
            ("8", "", "", "0 to 7"),
            ("-1", "", "", "0 to 7"),
            ("", "30", "", "with its unit"),
            ("", "-5s", "", "with its unit"),
            ("", "2h", "", "1h"),
            ("", "", "a", "SERVICE=PERCENT"),
            ("", "", "a=20%", "no % sign"),
            ("", "", "a=10,b=2.5", "whole percentage"),
            ("", "", "a=101", "0 to 100"),
            ("", "", "a=100,b=100", "more than 100"),
            ("", "", "a=1,a=2", "twice"),
            ("", "", "web=5", "itself"),
            ("", "", "other/a=5", "same namespace"),
            ("", "", "=5", "same namespace"),
            ("", "", eight, "more than 7"),
        ] {
            let mut read = steering(retries, slow_start, split);
            let bad = std::mem::take(&mut read.bad);
            assert!(
                matches!(&bad[..], [one] if one.problem.contains(cause)),
                "{bad:?}"
            );
            assert_eq!(read, Steering::default());
        }
    }
}
