// Starts Swagger UI, with a way back to the pages, and with one plain picker for a publish's files.
const statehouse = ({ React }) => {
  const element = React.createElement;

  // The stock widget has a picker for each item, and after a removal shows one file while it sends another.
  const Files = ({ onChange, disabled }) => {
    React.useEffect(() => void onChange([]), []);
    return element("input", { type: "file", multiple: true, disabled, onChange: (event) => onChange([...event.target.files]) });
  };

  // A file would otherwise outlive its picker, and be sent in place of what the form shows for the new type.
  const setRequestContentType = (original, system) => (change) => {
    const { value, pathMethod } = change;
    const before = system.oas3Selectors.requestContentType(...pathMethod);
    if (before && before !== value) {
      system.oas3Actions.setRetainRequestBodyValueFlag({ value: false, pathMethod });
      system.oas3Actions.setRequestBodyValue({ value: undefined, pathMethod });
    }
    return original(change);
  };

  return {
    statePlugins: { oas3: { wrapActions: { setRequestContentType } } },
    wrapComponents: {
      JsonSchema_array: (Original) => (props) =>
        element(props.schema.getIn(["items", "format"]) === "binary" ? Files : Original, props),
      BaseLayout: (Original) => (props) =>
        element(
          React.Fragment,
          null,
          element(
            "nav",
            { className: "statehouse" },
            element("a", { href: "/" }, "← Statehouse"),
            element("span", null, "If this server needs a token, give it to Authorize below. Signing in to the pages is separate, and only lets you read here."),
          ),
          element(Original, props),
        ),
    },
  };
};

// Reset forgets the files, but would leave their names in the picker. This sees the click before the button is gone.
const clearPickers = ({ target }) => {
  for (const picker of target.closest(".reset")?.closest(".opblock").querySelectorAll("input[type=file]") ?? []) {
    picker.value = "";
    setTimeout(() => picker.dispatchEvent(new Event("change", { bubbles: true })));
  }
};
document.addEventListener("click", clearPickers, { capture: true });

window.onload = () => {
  document.title = "API · Statehouse";
  window.ui = SwaggerUIBundle({
    dom_id: "#swagger-ui",
    url: "/openapi.json",
    validatorUrl: "none",
    deepLinking: true,
    tryItOutEnabled: true,
    defaultModelsExpandDepth: 0,
    presets: [SwaggerUIBundle.presets.apis],
    plugins: [statehouse],
  });
};
