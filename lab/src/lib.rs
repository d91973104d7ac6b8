//! Sealed Kubernetes clusters made of network namespaces.
