//! The pods behind backends' addresses. Only a running agent knows them.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::path::Path;

use super::selector::Label;
use crate::admin::{self, Pod, Question};

/// Services in one question, so that the agent does its other work in between.
const AT_ONCE: usize = 200;

#[derive(Default)]
pub struct Pods {
    /// By Service, since pods on the host's network share an address.
    of_services: HashMap<(String, String), HashMap<IpAddr, Pod>>,
}

impl Pods {
    pub fn of<'a>(pin_dir: &Path, ports: impl IntoIterator<Item = &'a Label>) -> Self {
        let services = BTreeSet::from_iter(ports.into_iter().map(service));
        let mut pods = Self::default();
        for services in Vec::from_iter(services).chunks(AT_ONCE) {
            let question = Question {
                pods_of: services.into(),
                ..Question::default()
            };
            let Ok(answer) = admin::ask(pin_dir, &question) else {
                break;
            };
            let by_ip = |pods: Vec<Pod>| pods.into_iter().map(|pod| (pod.ip, pod)).collect();
            (pods.of_services).extend(
                question
                    .pods_of
                    .into_iter()
                    .zip(answer.pods.into_iter().map(by_ip)),
            );
        }
        pods
    }

    pub fn get(&self, port: &Label, ip: IpAddr) -> Option<&Pod> {
        self.of_services.get(&service(port))?.get(&ip)
    }

    pub fn name(&self, port: &Label, ip: IpAddr) -> Option<String> {
        self.get(port, ip)?.name.clone()
    }
}

fn service(port: &Label) -> (String, String) {
    (port.namespace.clone(), port.name.clone())
}
