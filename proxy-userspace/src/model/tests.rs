use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::samples::{list, service, slice};
use super::*;
use crate::plan::{ServicePlan, plan_of};

fn key(name: &str) -> ServiceKey {
    ServiceKey::new("default", name)
}

fn service_object(name: &str) -> Object {
    Object::Service(key(name), service().into())
}

fn slice_object(owner: &str, name: &str, endpoints: &str) -> Object {
    Object::Slice {
        service: key(owner),
        slice: slice(name, endpoints),
        triggered_at: None,
    }
}

fn node_object(zone: &str, ip: &str) -> Object {
    let primary_ips = PerFamily::first_of(list(ip));
    Object::Node(
        Node {
            zone: Some(zone.into()),
            primary_ips,
            ..Node::default()
        }
        .into(),
    )
}

fn relist<'a>(model: &mut Model, objects: impl IntoIterator<Item = &'a Object>) {
    Resource::ALL
        .into_iter()
        .for_each(|resource| model.apply(Event::ListStarted(resource)));
    objects
        .into_iter()
        .for_each(|object| model.apply(Event::Put(object.clone())));
    Resource::ALL
        .into_iter()
        .for_each(|resource| model.apply(Event::ListFinished(resource)));
}

fn synced(objects: &[Object]) -> Model {
    let mut model = Model::new(NodeFacts::new("here"));
    relist(&mut model, objects);
    model.take_dirty();
    model
}

fn web_and_db() -> [Object; 4] {
    [
        service_object("web"),
        slice_object("web", "web-1", "1 @far zone=a"),
        service_object("db"),
        slice_object("db", "db-1", "2 @near"),
    ]
}

#[test]
fn a_service_passes_to_another_proxy_and_back() {
    let foreign = Object::ForeignService(key("web"), PerFamily::first_of(list("10.96.0.1")));
    let mut model = synced(&web_and_db());
    let mut after = |change: &dyn Fn(&mut Model)| {
        change(&mut model);
        let is_ours = model.get(&key("web")).is_some();
        let flags = (
            model.take_dirty().0.contains_key(&key("web")),
            model.take_ranges_changed(),
        );
        (is_ours, model.foreign_ips().count(), flags)
    };
    let hand_over = |model: &mut Model| model.apply(Event::Put(foreign.clone()));
    assert_eq!(after(&hand_over), (false, 1, (true, true)));
    assert_eq!(after(&hand_over), (false, 1, (false, false)));
    assert_eq!(
        after(&|model| relist(model, &web_and_db())),
        (true, 0, (true, true))
    );
    assert_eq!(
        after(&|model| relist(model, [&foreign])),
        (false, 1, (true, true))
    );
    assert_eq!(after(&|model| relist(model, [])), (false, 0, (false, true)));
}

#[test]
fn it_is_synced_once_every_list_has_finished() {
    let mut model = Model::new(NodeFacts::new("here"));
    for resource in Resource::ALL {
        model.apply(Event::ListStarted(resource));
        assert!(!model.is_synced());
        model.apply(Event::ListFinished(resource));
    }
    assert!(model.is_synced());
}

#[test]
fn only_real_changes_are_dirty() {
    let mut model = synced(&web_and_db());
    web_and_db()
        .into_iter()
        .for_each(|object| model.apply(Event::Put(object)));
    relist(&mut model, &web_and_db());
    model.apply(Event::Delete(ObjectId::Service(key("unknown"))));
    assert!(!model.has_dirty());

    model.apply(Event::Put(node_object("a", "")));
    assert_eq!(
        Vec::from_iter(model.take_dirty().0.into_keys()),
        [key("web")]
    );
    model.set_ejected(["near".into()].into());
    assert_eq!(
        Vec::from_iter(model.take_dirty().0.into_keys()),
        [key("db")]
    );
    model.set_ejected(["near".into(), "far".into()].into());
    assert_eq!(
        Vec::from_iter(model.take_dirty().0.into_keys()),
        [key("web")]
    );
}

#[test]
fn a_list_takes_effect_only_when_it_is_whole() {
    let mut model = synced(&web_and_db());
    model.apply(Event::ListStarted(Resource::Slices));
    model.apply(Event::Put(slice_object("web", "web-1", "")));
    assert!(!model.has_dirty());

    model.apply(Event::ListStarted(Resource::Slices));
    model.apply(Event::Unreadable(ObjectId::Slice(key("web-1"))));
    model.apply(Event::ListFinished(Resource::Slices));
    assert_eq!(
        Vec::from_iter(model.take_dirty().0.into_keys()),
        [key("db")]
    );
    assert_eq!(model.get(&key("web")).unwrap().1[0].endpoints.len(), 1);
    assert_eq!(model.get(&key("db")).unwrap().1, []);
}

#[derive(Clone, Debug)]
enum Step {
    Put(Object),
    Delete(ObjectId),
    /// A change that the watch misses, found by the relist that follows.
    Missed(Object, ObjectId),
    Eject(&'static str),
    ApiServer(&'static str),
}

fn one_of(words: &'static [&'static str]) -> impl Strategy<Value = &'static str> {
    prop::sample::select(words)
}

fn any_object() -> impl Strategy<Value = Object> {
    let owner = || one_of(&["web", "web-2"]);
    let endpoint = (
        1..4,
        one_of(&["", "@here", "@near", "@far"]),
        one_of(&["", "", "draining", "down"]),
        one_of(&["", "zone=a", "zone=b", "zone=a node=here"]),
    )
        .prop_map(|(ip, node, state, hints)| format!("{ip} {node} {state} {hints}"));
    let endpoints = prop::collection::vec(endpoint, 0..4);
    prop_oneof![
        2 => (owner(), one_of(&["", "192.0.2.1"]), one_of(&["", "172.16.0.0/24"])).prop_map(|(name, ips, ranges)| {
            let service = Service { load_balancer_ips: list(ips), source_ranges: list(ranges), ..service() };
            Object::Service(key(name), service.into())
        }),
        4 => (owner(), one_of(&["x", "y", "z"]), endpoints)
            .prop_map(|(owner, name, endpoints)| slice_object(owner, name, &endpoints.join(","))),
        1 => (one_of(&["a", "b"]), one_of(&["172.16.0.1", "172.17.0.1"])).prop_map(|(zone, ip)| node_object(zone, ip)),
    ]
}

fn any_step() -> impl Strategy<Value = Step> {
    let id = || {
        any_object()
            .prop_map(|object| object.id())
            .prop_filter("facts outlive the Node", |id| {
                !matches!(id, ObjectId::Node(_))
            })
    };
    prop_oneof![
        6 => any_object().prop_map(Step::Put),
        2 => id().prop_map(Step::Delete),
        1 => (any_object(), id()).prop_map(|(object, id)| Step::Missed(object, id)),
        1 => one_of(&["near", "far", "none"]).prop_map(Step::Eject),
        1 => one_of(&["192.0.2.1:80", ""]).prop_map(Step::ApiServer),
    ]
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// Replanning just the dirty Services, after any history, gives what a fresh start would.
    #[test]
    fn any_history_ends_as_a_fresh_start(steps in prop::collection::vec(any_step(), 1..40)) {
        let mut model = synced(&[]);
        let mut cluster = HashMap::new();
        let mut plans: BTreeMap<ServiceKey, ServicePlan> = BTreeMap::new();
        for step in steps {
            match step {
                Step::Put(object) => {
                    cluster.insert(object.id(), object.clone());
                    model.apply(Event::Put(object));
                }
                Step::Delete(id) => {
                    cluster.remove(&id);
                    model.apply(Event::Delete(id));
                }
                Step::Missed(object, id) => {
                    cluster.insert(object.id(), object);
                    cluster.remove(&id);
                    relist(&mut model, cluster.values());
                }
                Step::Eject(node) => model.set_ejected([node.into()].into()),
                Step::ApiServer(address) => model.apply(Event::ApiServers(list(address).into())),
            }
            for key in model.take_dirty().0.into_keys() {
                match plan_of(&model, &key) {
                    Some(plan) => plans.insert(key, plan),
                    None => plans.remove(&key),
                };
            }

            let NodeFacts { ejected, api_servers, .. } = model.facts().clone();
            let mut fresh = Model::new(NodeFacts { ejected, api_servers, ..NodeFacts::new("here") });
            relist(&mut fresh, cluster.values());
            let expected = fresh.keys().map(|key| (key.clone(), plan_of(&fresh, key).unwrap())).collect();
            prop_assert_eq!(&plans, &expected);
            let endpoints = model.entries.values().flat_map(|entry| endpoints(&entry.slices));
            let nodes: HashSet<_> = endpoints.filter_map(|endpoint| endpoint.node.as_ref()).collect();
            prop_assert_eq!(model.endpoint_nodes().collect::<HashSet<_>>(), nodes);
        }
        relist(&mut model, []);
        prop_assert!(model.entries.is_empty() && model.slice_owners.is_empty());
    }
}
