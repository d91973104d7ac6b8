//! Values as Go programs spell them. An error says what was expected.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ipnet::IpNet;
use proxy_common::opening::MOST_RETRIES;

use crate::model::{Family, parse_cidr, parse_ip};

pub(crate) type Parsed<T> = Result<T, &'static str>;

pub(super) fn text(text: &str) -> Parsed<String> {
    Ok(text.to_owned())
}

pub(super) fn boolean(text: &str) -> Parsed<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "t" | "1" => Ok(true),
        "false" | "f" | "0" => Ok(false),
        _ => Err("expected true or false"),
    }
}

pub(super) fn count(text: &str) -> Parsed<u32> {
    text.parse()
        .map_err(|_| "expected a whole number, 0 or more")
}

pub(crate) fn retries(text: &str) -> Parsed<u8> {
    let count = text.parse().ok().filter(|count| *count <= MOST_RETRIES);
    count.ok_or("expected a whole number from 0 to 7")
}

pub(super) fn port(text: &str) -> Parsed<u16> {
    text.parse().map_err(|_| "expected a port number")
}

pub(super) fn port_range(text: &str) -> Parsed<std::ops::RangeInclusive<u16>> {
    let range = text
        .split_once('-')
        .and_then(|(first, last)| Some(port(first).ok()?..=port(last).ok()?));
    range
        .filter(|range| *range.start() != 0 && !range.is_empty())
        .ok_or("expected a range of ports, such as 1024-29999")
}

pub(super) fn ip(text: &str) -> Parsed<IpAddr> {
    parse_ip(text).ok_or("expected an IP address")
}

pub(super) fn cidr(text: &str) -> Parsed<IpNet> {
    parse_cidr(text.trim()).ok_or("expected a CIDR, such as 10.244.0.0/16")
}

pub(crate) fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

pub(super) fn cidr_per_family(text: &str) -> Parsed<Vec<IpNet>> {
    let cidrs: Vec<_> = items(text).map(cidr).collect::<Parsed<_>>()?;
    match cidrs[..] {
        [] | [_] => Ok(cidrs),
        [a, b] if Family::of(a.addr()) != Family::of(b.addr()) => Ok(cidrs),
        _ => Err("expected at most one CIDR of each family"),
    }
}

/// `None` for the empty string, which turns a listener off.
pub(super) fn listen_address(text: &str, default_port: u16) -> Parsed<Option<SocketAddr>> {
    if text.is_empty() {
        return Ok(None);
    }
    let with_port = || {
        let (host, port) = text.rsplit_once(':')?;
        let ip = match host {
            "" => Family::V4.unspecified(),
            _ => parse_ip(host.trim_start_matches('[').trim_end_matches(']'))?,
        };
        Some(SocketAddr::new(ip, port.parse().ok()?))
    };
    let address = parse_ip(text)
        .map(|ip| SocketAddr::new(ip, default_port))
        .or_else(with_port);
    address.map(Some).ok_or("expected IP or IP:PORT")
}

pub(crate) fn duration(text: &str) -> Parsed<Duration> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let parse = || {
        let (mut rest, mut seconds) = (text, 0.0);
        loop {
            let (number, tail) = rest.split_at(rest.find(|c| !is_numeric(c))?);
            let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
            let scale = match unit {
                "h" => 3600.0,
                "m" => 60.0,
                "s" => 1.0,
                "ms" => 1e-3,
                "us" | "µs" | "μs" => 1e-6,
                "ns" => 1e-9,
                _ => return None,
            };
            seconds += number.parse::<f64>().ok()? * scale;
            rest = tail;
            if rest.is_empty() {
                return (seconds <= f64::from(u32::MAX)).then(|| Duration::from_secs_f64(seconds));
            }
        }
    };
    parse().ok_or("expected a duration with its unit, such as 30s or 1h30m")
}
