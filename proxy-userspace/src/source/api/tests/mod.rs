//! The watch loop against a scripted server, for answers that a real one can't be made to give on
//! cue. `tests/control_plane` has the real one.

mod script;

use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::mpsc;
use tokio::time::Instant;

use self::script::*;
use super::stream::WatchReader;
use super::*;
use crate::config::RateLimit;
use crate::testing::private_network;

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn a_watch_that_is_cut_short_resumes_after_its_last_event() {
    let mut script = Script::listed().await;
    let changes = [
        ("ADDED", "c", 11),
        ("MODIFIED", "a!", 12),
        ("DELETED", "b!", 13),
        ("BOOKMARK", "", 20),
    ];
    let body = changes
        .map(|(kind, name, version)| change(kind, name, version))
        .concat()
        + "{\"type\":";
    script
        .answer("watch=true&resourceVersion=10", 200, &body)
        .await;
    script.answer(VERIFY, 200, &list(25, "a")).await;
    assert_eq!(script.watches_from(20).await, "a c");
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn an_expired_version_is_listed_again_however_it_is_announced() {
    for (status, body) in [
        (200, "{\"type\":\"ERROR\",\"object\":{\"code\":410}}\n"),
        (410, ""),
    ] {
        let mut script = Script::listed().await;
        script.answer("watch=true", status, body).await;
        script.answer(CACHED, 200, &list(30, "a! c bad! d")).await;
        assert_eq!(script.watches_from(30).await, "a c d");
    }
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn a_busy_server_is_not_asked_for_a_list() {
    let mut script = Script::listed().await;
    script.answer("watch=true", 429, "").await;
    script.answer(VERIFY, 429, "").await;
    script.answer(VERIFY, 200, &list(10, "")).await;
    assert_eq!(script.watches_from(10).await, "a b");
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn an_older_state_is_believed_only_from_etcd() {
    let mut script = Script::listed().await;
    script.answer("watch=true", 410, "").await;
    script.answer(CACHED, 200, &list(5, "stale")).await;
    script
        .answer(
            CONSISTENT,
            200,
            &list(6, "a").replace(r#""6""#, r#""6", "continue": "more""#),
        )
        .await;
    script
        .answer("continue=more", 200, &list(6, "restored"))
        .await;
    assert_eq!(script.watches_from(6).await, "a restored");

    script.answer(VERIFY, 200, &list(3, "")).await;
    script
        .answer(
            CONSISTENT,
            200,
            r#"{"items": null, "metadata": {"resourceVersion": "3"}}"#,
        )
        .await;
    assert_eq!(script.watches_from(3).await, "");
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn nothing_is_pruned_for_an_answer_that_is_not_a_whole_list() {
    let mut script = Script::listed().await;
    script.answer("watch=true", 410, "").await;
    let whole = list(30, "a");
    for body in [
        &whole[..whole.len() - 1],
        "<html>",
        r#"{"metadata": {"resourceVersion": "30"}}"#,
        r#"{"items": []}"#,
    ] {
        script.answer(CACHED, 200, body).await;
        script.answer(VERIFY, 200, &whole).await;
    }
    let _pending = answer(&script.server, CACHED, 200, "").await;
    assert_eq!(script.services(), "a b");
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn a_cluster_without_service_cidrs_has_none() {
    let mut script = Script::start(Resource::ServiceCidrs).await;
    script.answer("/v1/servicecidrs", 404, "").await;
    script.answer("/v1beta1/servicecidrs", 404, "").await;
    let finished = async {
        while script.events.recv().await.unwrap() != Event::ListFinished(Resource::ServiceCidrs) {}
    };
    timeout(Duration::from_secs(20), finished).await.unwrap();
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn a_watch_goes_on_without_the_selector_that_an_older_server_refuses() {
    let script = Script::listed().await;
    script.answer("watch=true&clusterIP", 400, "").await;
    let without = "watch=true&resourceVersion=10 &!clusterIP";
    script.answer(without, 200, "").await;
}

#[test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
fn after_an_outage_a_watch_resumes_only_if_its_last_change_is_replayed() {
    let stories = [
        (change("ADDED", "c", 11), true),
        (change("ADDED", "b", 11) + &change("ADDED", "c", 11), true),
        (change("ADDED", "c", 12), false),
        (change("ADDED", "d", 11), false),
        (change("ADDED", "c", 11).replace(":80", ":81"), false),
        (change("BOOKMARK", "", 30), false),
        (
            "{\"type\":\"ERROR\",\"object\":{\"code\":410}}\n".into(),
            false,
        ),
        (String::new(), false),
    ];
    let tell = async |(replayed, resumes): (String, bool)| {
        let mut script = Script::listed().await;
        let seen = change("ADDED", "c", 11) + &change("BOOKMARK", "", 20);
        script.answer("watch=true", 200, &seen).await;
        script.outage(30).await;
        let replay = "watch=true&resourceVersion=10 ";
        if resumes {
            // Another history may have changes that are older than our bookmark.
            let body = replayed + &change("DELETED", "a", 15);
            script.answer(replay, 200, &body).await;
            script.answer(VERIFY, 200, &list(30, "")).await;
            assert_eq!(script.watches_from(15).await, "b c");
        } else {
            let _open = answer(&script.server, replay, 200, &replayed).await;
            script.answer(CACHED, 200, &list(30, "x")).await;
            assert_eq!(script.watches_from(30).await, "x");
        }
    };
    // Each has its own thread, and so its own network.
    std::thread::scope(|scope| {
        for story in stories {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            scope.spawn(move || runtime.enable_all().build().unwrap().block_on(tell(story)));
        }
    });
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn the_newest_item_of_a_list_is_its_last_change() {
    let script = Script::start(Resource::Services).await;
    let items = [service("a", 3), service("b", 7), service("c", 5)];
    let body = json!({"metadata": {"resourceVersion": "10"}, "items": items});
    script.answer(CACHED, 200, &body.to_string()).await;
    script.answer("watch=true", 200, "").await;
    let cut = Instant::now();
    script.outage(10).await;
    assert!(
        cut.elapsed() >= Duration::from_secs(2),
        "Retry-After was cut short"
    );
    let replayed = change("MODIFIED", "b", 7);
    script
        .answer("watch=true&resourceVersion=6 ", 200, &replayed)
        .await;
    script.answer(VERIFY, 200, &list(10, "")).await;
    script
        .answer("watch=true&resourceVersion=7 ", 200, "")
        .await;
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn a_list_after_the_first_waits_for_its_turn() {
    let (server, connection) = connection(UNLIMITED).await;
    let spread = &connection.cluster.spread;
    let delay = (1..).find_map(|nodes| {
        spread.set_nodes(nodes);
        Some(spread.list_delay()).filter(|delay| delay.as_millis() > 300 || nodes == 5000)
    });
    let (sender, _events) = mpsc::channel(100);
    let selection = Selection::new(Resource::Services, "here");
    tokio::spawn(Watcher::new(connection, selection, sender).run());
    answer(&server, CACHED, 200, &list(10, "a")).await;
    let start = Instant::now();
    answer(&server, "watch=true", 410, "").await;
    answer(&server, CACHED, 200, "").await;
    assert!(Some(start.elapsed()) >= delay);
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn lookups_keep_to_the_rate_and_hold_up_no_list() {
    let start = Instant::now();
    let (server, connection) = connection(RateLimit { qps: 4.0, burst: 1 }).await;
    for _ in 0..100 {
        let cluster = connection.cluster.clone();
        tokio::spawn(async move { node_addresses(&cluster, "other").await });
    }
    answer(&server, "/nodes", 200, &list(1, "")).await;
    let (sender, _events) = mpsc::channel(100);
    let selection = Selection::new(Resource::Services, "here");
    tokio::spawn(Watcher::new(connection, selection, sender).run());
    // On a slow machine, the next few may have gone out before the watcher started.
    let mut lookups = 1;
    loop {
        let mut line = String::new();
        let (stream, _) = server.accept().await.unwrap();
        BufReader::new(stream).read_line(&mut line).await.unwrap();
        if line.contains("/services") {
            break;
        }
        lookups += 1;
    }
    assert!((2..50).contains(&lookups), "{lookups}");
    assert!(start.elapsed() >= Duration::from_millis(250) * lookups);
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn a_compressed_list_counts_only_if_it_is_whole() {
    let gzip = |text: String| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        std::io::Write::write_all(&mut encoder, text.as_bytes()).unwrap();
        encoder.finish().unwrap()
    };
    let (head, asks) = (
        "200 OK\r\nContent-Encoding: gzip",
        "accept-encoding: gzip&!watch",
    );
    let mut script = Script::start(Resource::Services).await;
    let whole = gzip(list(10, "a b").replace("12345", &format!("\"{}\"", "x".repeat(200_000))));
    for bad in [
        &whole[..whole.len() - 1],
        &[&whole[..], b"more"].concat(),
        b"not gzip at all",
    ] {
        answer_with(&script.server, asks, head, bad).await;
    }
    answer_with(&script.server, asks, head, &whole).await;
    assert_eq!(script.watches_from(10).await, "a b");
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn a_watch_that_is_silent_past_its_end_has_hung() {
    let (server, mut connection) = connection(UNLIMITED).await;
    let request = Selection::new(Resource::Services, "")
        .list(ListParams::default())
        .unwrap();
    let (_open, body) = tokio::join!(
        answer(&server, "", 200, ""),
        connection.send(request, Duration::from_secs(1))
    );
    let mut watch = WatchReader::new(body.unwrap(), Resource::Services, Instant::now());
    assert!(matches!(watch.next().await, Err(Failure::Unreachable(_))));
}

#[tokio::test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
async fn a_snapshot_gives_up_on_a_dead_server_and_says_why() {
    private_network();
    let config = crate::testing::config(&format!("--master http://{SERVER}")).unwrap();
    let snapshot = crate::source::snapshot(&config, Duration::from_millis(2100));
    let error = timeout(Duration::from_secs(20), snapshot)
        .await
        .unwrap()
        .err()
        .unwrap()
        .to_string();
    assert!(
        error.starts_with("can't list services") && error.contains("Connection refused"),
        "{error}"
    );
}
