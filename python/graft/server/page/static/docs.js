// Renders the server's OpenAPI document.

import { ROOT, byId, element, getJson, notify } from "./common.js";

const LIMITS = {
  minimum: "at least",
  maximum: "at most",
  minItems: "fewest items",
  maxItems: "most items",
  minLength: "shortest",
  maxLength: "longest",
};

let schemas = {};

const nameOf = (reference) => reference.split("/").at(-1);
// Any optional field may be null, so the types leave that out.
const alternatives = (schema) => (schema.anyOf ?? schema.oneOf)?.filter((one) => one.type !== "null");
const unique = (items) => [...new Set(items)];

function typeName(schema) {
  if (schema.$ref) return nameOf(schema.$ref);
  if (alternatives(schema)) return unique(alternatives(schema).map(typeName)).join(" | ");
  if ("const" in schema) return JSON.stringify(schema.const);
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  if (schema.type === "array") return `list of ${enclosed(typeName(schema.items ?? {}))}`;
  return schema.type ?? "any";
}

const enclosed = (name) => (name.includes(" | ") ? `(${name})` : name);

/** The names of the schemas that a field's type mentions. */
function mentioned(schema) {
  if (schema.$ref) return [nameOf(schema.$ref)];
  return (alternatives(schema) ?? (schema.items ? [schema.items] : [])).flatMap(mentioned);
}

/** A <details> whose content is made when it is first opened, since schemas may be recursive. */
function folded(className, summary, makeContent) {
  const details = element("details", className, element("summary", "", ...summary));
  details.addEventListener("toggle", () => details.append(...makeContent()), { once: true });
  return details;
}

function fieldRow(name, schema, isRequired) {
  const notes = Object.keys(LIMITS).filter((key) => key in schema).map((key) => `${LIMITS[key]} ${schema[key]}`);
  if (schema.default != null) notes.unshift(`default ${JSON.stringify(schema.default)}`);
  const label = element("dt", "", element("code", "", name));
  if (isRequired) label.append(" ", element("small", "required", "required"));
  const about = element("dd", "", element("code", "", typeName(schema)), " ");
  about.append(element("span", "quiet", [notes.join(", "), schema.description].filter(Boolean).join(". ")));
  for (const inner of unique(mentioned(schema))) {
    about.append(folded("schema", [inner], () => [fieldList(schemas[inner])]));
  }
  return element("div", "field", label, about);
}

function fieldList({ properties = {}, required = [] }) {
  const isRequired = (name) => required.includes(name);
  const names = Object.keys(properties).sort((a, b) => isRequired(b) - isRequired(a));
  return element("dl", "", ...names.map((name) => fieldRow(name, properties[name], isRequired(name))));
}

const jsonSchemaOf = (part) => part?.content?.["application/json"]?.schema;

function bodyOf(operation) {
  const schema = jsonSchemaOf(operation.requestBody);
  return schema?.$ref ? schemas[nameOf(schema.$ref)] : schema;
}

function sections(operation) {
  const parts = [];
  const add = (title, content) => parts.push(element("h3", "quiet", title), content);
  if (operation.parameters) {
    const rows = operation.parameters.map((one) => fieldRow(one.name, one.schema, one.required));
    add("Parameters", element("dl", "", ...rows));
  }
  if (bodyOf(operation)) add("JSON body", fieldList(bodyOf(operation)));
  const replies = Object.entries(operation.responses).map(([status, reply]) => {
    const about = element("dd", "", reply.description);
    for (const name of mentioned(jsonSchemaOf(reply) ?? {})) {
      about.append(folded("schema", [name], () => [fieldList(schemas[name])]));
    }
    return element("div", "field", element("dt", "", element("code", "", status)), about);
  });
  add("Responses", element("dl", "", ...replies));
  return parts;
}

function show({ info, paths, components }) {
  schemas = components.schemas;
  const entries = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => {
      const summary = [
        element("code", `method ${method}`, method.toUpperCase()),
        element("code", "path", path),
        element("span", "quiet", operation.summary),
      ];
      const words = [method, path, operation.summary, ...Object.keys(bodyOf(operation)?.properties ?? {})];
      return [folded("operation", summary, () => sections(operation)), words.join(" ").toLowerCase()];
    }),
  );
  byId("operations").append(...entries.map(([node]) => node));
  byId("source").textContent = `${info.title} ${info.version}, as described by ${new URL("openapi.json", ROOT)}`;
  byId("filter").addEventListener("input", ({ target }) => {
    for (const [node, words] of entries) node.hidden = !words.includes(target.value.toLowerCase());
  });
  document.querySelector("main").hidden = false;
}

try {
  show(await getJson("openapi.json"));
} catch (error) {
  notify(`The API's description cannot be read: ${error.message}`);
}
