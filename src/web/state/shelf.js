// Values that outlive the tab, and that all tabs share. They are in IndexedDB, since they may hold files.

import { changed } from "./changes.js";

const STORE = "values";

/** @template Value */
export class Shelf {
  /** @type {Map<string, Value>} */
  values = new Map();
  /** @type {IDBDatabase | undefined} */
  #database;
  /** @type {BroadcastChannel | undefined} */
  #otherTabs;
  /**
   * What has been set since this tab opened, which is newer than what it finds.
   * @type {Set<string>}
   */
  #written = new Set();

  /** @param {string} name */
  constructor(name) {
    // A proxy may put several services under one origin.
    this.name = `dsh-${name}:${location.pathname}`;
  }

  /** Until this is called, or if the browser refuses, values last as long as the tab. */
  open() {
    this.#otherTabs = new BroadcastChannel(this.name);
    this.#otherTabs.onmessage = ({ data: [key, value] }) => this.#keep(key, value);
    const opening = indexedDB.open(this.name);
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
    opening.onsuccess = () => {
      this.#database = opening.result;
      for (const key of this.#written) this.#save(key);
      const store = opening.result.transaction(STORE).objectStore(STORE);
      const [keys, values] = [store.getAllKeys(), store.getAll()];
      values.onsuccess = () => {
        keys.result.map(String).forEach((key, at) => {
          if (!this.#written.has(key)) this.values.set(key, values.result[at]);
        });
        changed();
      };
    };
  }

  /** @param {string} key @param {Value | undefined} value */
  set(key, value) {
    this.#keep(key, value);
    this.#save(key);
    this.#otherTabs?.postMessage([key, value]);
  }

  /** @param {string} key @param {Value | undefined} value */
  #keep(key, value) {
    if (value === undefined) this.values.delete(key);
    else this.values.set(key, value);
    this.#written.add(key);
    changed();
  }

  /** @param {string} key */
  #save(key) {
    const store = this.#database?.transaction(STORE, "readwrite").objectStore(STORE);
    if (this.values.has(key)) store?.put(this.values.get(key), key);
    else store?.delete(key);
    // The tab may close before the browser would commit by itself.
    store?.transaction.commit();
  }
}
